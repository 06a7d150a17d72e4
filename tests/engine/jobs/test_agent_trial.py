"""The episode that `check` plays against a canned completion."""

import pydantic
import pytest

from rlctl.engine.endpoint.types import ChatRequest
from rlctl.engine.rollout.agents.canned import CannedBackend
from tests.support import local
from tests.support.agent_calls import ASK
from tests.support.recipes import write_recipe
from tests.support.refusals import refused


@pytest.fixture
def check(model, tmp_path):
    def check(body):
        (tmp_path / "agent.py").write_text(f"{ASK}\ndef run(row):\n    {body}")
        rows = [{"task": "Six times seven?", "answer": "forty-two"}]
        agent = {"path": "agent.py", "max_calls": 3}
        path = write_recipe(tmp_path, model, rows=rows, agent=agent, reward=[{"type": "agent"}])
        return local.stage(path, "data.max_prompt_tokens=64")

    return check


def test_an_agent_that_fails_on_the_first_row_is_refused_with_its_stderr(check):
    with refused("agent.py", "ValueError", "'forty-two'", "Six times seven?", "cannot parse"):
        check("os.write(2, row['task'].encode()); return int(ask())")


def test_an_agent_that_asks_until_it_likes_the_answer_passes_and_leaves_nothing_in_the_run(check):
    folder = check("while ask() != 'Done': open('log.txt', 'a').write('again')")
    assert folder.plan.exists() and not list(folder.root.rglob("log.txt"))


async def test_a_required_call_goes_to_the_tool_that_ends_the_loop_with_arguments_that_fit():
    class Source(pydantic.BaseModel):
        page: int | None
        trusted: bool

    class Answer(pydantic.BaseModel, strict=True):
        text: str
        source: Source
        notes: list[str]

    functions = [{"name": "search"}, {"name": "final_answer", "parameters": Answer.model_json_schema()}]
    request = ChatRequest([], [{"function": function} for function in functions], "required")
    (result,) = [result async for result in CannedBackend(1, "42").complete(request)]
    (call,) = result.choices[0].message.tool_calls
    assert call.name == "final_answer" and Answer.model_validate_json(call.arguments).text == "42"
