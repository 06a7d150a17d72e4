"""The agent of `agent-demo`: the model picks a record to look up, and then answers a question from it.

This is an ordinary program on the `openai` client. It makes its own task from the seed.
"""

import random

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam

PLACES = ["shop", "school", "farm", "ship", "house", "club"]
THINGS = ["books", "cups", "chairs", "keys", "hats", "lamps", "boxes", "coins"]


def run(seed: int, model: str) -> float:
    rng = random.Random(seed)
    place, things = rng.choice(PLACES), rng.choice(THINGS)
    records = {name: rng.sample(range(10, 100), 2) for name in PLACES}
    client = OpenAI()
    messages: list[ChatCompletionMessageParam] = [{"role": "system", "content": "Be brief."}]

    def ask(text: str) -> str:
        messages.append({"role": "user", "content": text})
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message.content
        messages.append({"role": "assistant", "content": reply})
        return reply or ""

    choice = ask(f"I count the {things} of the {place}. Which place do I look up?").lower()
    found = next((name for name in PLACES if name in choice), PLACES[0])
    age, count = records[found]
    answer = ask(f"The {found} is {age} years old and has {count} {things}. How many {things}?")

    expected = str(records[place][1])
    if answer.strip(" .") == expected:
        return 1.0
    return 0.2 if expected in answer else 0.0
