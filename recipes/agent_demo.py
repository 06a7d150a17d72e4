"""The agent of `agent-demo`: the model names a place, whose record is looked up. It then reads the record.

This is an ordinary program on the `openai` client. It makes its own task from the seed.
"""

import random
import re

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam

PLACES = ["shop", "school", "farm", "ship", "house", "club"]
THINGS = ["books", "cups", "chairs", "keys", "hats", "lamps", "boxes", "coins"]


def run(seed: int, model: str) -> float:
    rng = random.Random(seed)
    place, things = rng.choice(PLACES), rng.choice(THINGS)
    records = {name: rng.sample(range(10, 100), 2) for name in PLACES}
    client = OpenAI()
    messages: list[ChatCompletionMessageParam] = [{"role": "system", "content": "Answer in one sentence."}]

    def ask(text: str) -> str:
        messages.append({"role": "user", "content": text})
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message.content
        messages.append({"role": "assistant", "content": reply})
        return reply or ""

    where = ask(f"Tom keeps his {things} at the {place}. Where does Tom keep them?").lower()
    found = next((name for name in PLACES if name in where), None)
    if found:
        age, count = records[found]
        answer = ask(f"The {found} is {age} years old and has {count} {things}. How many {things}?")
    else:
        answer = ask(f"There is no record of that place. How many {things}?")
    return float(found == place and re.findall(r"\d+", answer) == [str(records[place][1])])
