"""Agents on the real client libraries, with no line about rlctl, and a model that can call their tool."""

import textwrap

from tests.support.models import make_phrase_model
from tests.support.plays import call
from tests.support.recipes import write_recipe

_SCORE = """
    import zlib

    def score(text):
        return zlib.crc32(str(text).encode()) % 100 / 100
"""
_ADD = '''
    def add(a: int, b: int) -> int:
        """Add.

        Args:
            a: One.
            b: Two.
        """
        return a + b
'''
LIBRARIES = {
    "openai": """
        from concurrent.futures import ThreadPoolExecutor
        from openai import OpenAI

        client = OpenAI()

        def ask(messages, **fields):
            return client.chat.completions.create(model="gpt-4o", messages=messages, **fields)

        def run(row):
            messages = [{"role": "user", "content": row["question"]}]
            with ThreadPoolExecutor() as pool:
                drafts = [reply.choices[0].message for reply in pool.map(ask, [messages] * 2)]
            messages += [min(drafts, key=lambda draft: draft.content), {"role": "user", "content": "Sure?"}]
            chunks = ask(messages, stream=True, stop=["7"])
            return score("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
    """,
    "openai-agents": """
        from agents import Agent, Runner, function_tool

        agent = Agent(name="Adder", instructions="Add.", tools=[function_tool(add)])

        async def run(row):
            return score((await Runner.run(agent, row["question"], max_turns=30)).final_output)
    """,
    "langchain-openai": """
        from langchain_core.tools import tool
        from langchain_openai import ChatOpenAI

        def run(row, model):
            chat, messages = ChatOpenAI(model=model).bind_tools([tool(add)]), [("user", row["question"])]
            for _ in range(2):
                reply = chat.invoke(messages)
                results = [tool(add).invoke(call) for call in reply.tool_calls]
                messages += [reply, *(results or [("user", "Sure?")])]
            return score(reply.content + str([call["args"] for call in reply.tool_calls]))
    """,
    "smolagents": """
        from smolagents import EMPTY_PROMPT_TEMPLATES, OpenAIServerModel, ToolCallingAgent, tool

        def run(row, model):
            prompts = EMPTY_PROMPT_TEMPLATES | {"system_prompt": "Add."}
            llm = OpenAIServerModel(model)
            agent = ToolCallingAgent([tool(add)], llm, prompts, max_steps=1, verbosity_level=0)
            return score(agent.run(row["question"]))
    """,
}


def make_adder(folder):
    """A third of its tokens are calls of `add`, and a third end a turn."""
    phrases = [call("add", a=n, b=1) for n in range(300)] + [f"{n}. " for n in range(200)]
    return make_phrase_model(folder, phrases)


def agent_recipe(folder, model, source, **tables):
    """`source` defines `run`, and may use `score` and `add`."""
    usual = {
        "agent": {"path": "agent.py"},
        "reward": [{"type": "agent"}],
        "data": {"max_prompt_tokens": 1500},
        "rollout": {"prompts_per_step": 1, "samples_per_prompt": 3},
        "train": {"steps": 2},
    }
    for name, keys in tables.items():
        usual[name] = usual.get(name, {}) | keys if isinstance(keys, dict) else keys
    recipe = write_recipe(folder, model, **usual)
    (folder / "agent.py").write_text("".join(map(textwrap.dedent, (_SCORE, _ADD, source))))
    return recipe
