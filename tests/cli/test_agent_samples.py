"""`samples` and the TUI show every call of an agent's episode."""

import array
import csv
import io
import json

import pytest
from msgspec.structs import replace
from rich.style import Style

from rlctl.rpc import protocol
from rlctl.run import events
from rlctl.run.events import AgentCall, Sample, Segment
from rlctl.tui.panes.conversation import paragraphs
from tests.support import local
from tests.support.models import make_tokenizer
from tests.support.recipes import write_recipe
from tests.support.records import add_to_database
from tests.support.screens import opened

STDERR = "the agent exited with status 1:\nKeyError: [bold]\x1b[31m"
CALLS = [
    AgentCall(
        sequence=0, prompt="Plan.", completion="ab", finish="stop", prompt_tokens=5, completion_tokens=2
    ),
    AgentCall(
        sequence=1, prompt="Help.", completion="cd", finish="stop", prompt_tokens=5, completion_tokens=2
    ),
    AgentCall(error="logit_bias is not supported"),
    AgentCall(
        sequence=0,
        extends=0,
        prompt="[/b]\a",
        completion="ef",
        finish="length",
        prompt_tokens=12,
        completion_tokens=2,
    ),
]


@pytest.fixture(scope="module")
def recorded(model, tmp_path_factory):
    """A step with an episode whose two sequences alternate, and an episode that never called the model."""
    tokenizer = make_tokenizer()
    parts = [("prompt", "Plan."), ("model", "ab"), ("tool", "[/b]\a"), ("model", "ef")]
    parts += [("prompt", "Help."), ("model", "cd")]
    played = Sample(
        step=1,
        eval=False,
        row=1,
        group=0,
        reward=1.0,
        rewards={},
        advantage=0.0,
        prompt="Plan.",
        response="ab Help. cd ef",
        finish="stop",
        error=None,
        response_tokens=6,
        segments=[Segment(role, tokenizer.encode(text, add_special_tokens=False)) for role, text in parts],
        arrays={"sampler_logprob": array.array("f", [0, 0, 0, -5, -5, 0]).tobytes()},
        calls=CALLS,
    )
    nothing = {"prompt": "", "response": "", "response_tokens": 0, "segments": [], "arrays": {}, "calls": []}
    crashed = replace(played, **nothing, reward=None, finish="error", error=STDERR)
    folder = local.stage(write_recipe(tmp_path_factory.mktemp("agent"), model))
    return local.Result(folder, events.Ended("succeeded"), [events.Samples(1, [played, crashed])])


@pytest.fixture
def run(rlctl, recorded):
    return add_to_database(rlctl, recorded)[0]


def test_samples_prints_every_call_and_the_agents_stderr(rlctl, run):
    assert [" ".join(line.split()) for line in rlctl("samples", run).stdout.splitlines()[1:]] == [
        "prompt Plan.",
        "--- reward 1, advantage 0, 6 tokens, finish: stop",
        *("call 1 sequence 1, 5 + 2 tokens, finish: stop", "prompt (the group's, as above)", "response ab"),
        *("call 2 sequence 2, 5 + 2 tokens, finish: stop", "prompt Help.", "response cd"),
        *("call 3 refused", "error logit_bias is not supported"),
        "call 4 sequence 1, extends call 1, 12 + 2 tokens, finish: length",
        *("added [/b]\\x07", "response ef"),
        "--- reward -, advantage 0, 0 tokens, finish: error",
        *("response (empty)", "error the agent exited with status 1:", "KeyError: [bold]\\x1b[31m"),
    ]


def test_json_and_csv_have_every_call(rlctl, run):
    played, crashed = rlctl.json("samples", run, "--tokens")
    assert [(call["completion"], call["extends"]) for call in played["calls"]] == [
        *(("ab", None), ("cd", None), ("", None), ("ef", 0))
    ]
    assert (crashed["calls"], crashed["segments"], crashed["arrays"], crashed["error"]) == (
        [],
        [],
        {},
        STDERR,
    )
    row, _ = csv.DictReader(io.StringIO(rlctl("samples", run, "--csv").stdout))
    assert json.loads(row["calls"].removeprefix("'")) == played["calls"]


def test_a_token_is_coloured_in_its_own_call_when_sequences_alternate(rlctl, run):
    (row,) = rlctl.ask(protocol.FindSamples(run, search="logit_bias")).rows
    reading, strong = rlctl.ask(protocol.ReadSample(row.id, pieces=True)), Style(bold=True)
    _, lines = paragraphs(reading, "log-probability", [Style(), strong])
    colored = [(line.text, span.start) for line in lines for span in line.spans if span.style is strong]
    assert colored == [("cd", 0), ("ef", 1)]


async def test_the_tui_shows_every_call_and_an_episode_with_no_tokens(rlctl, run):
    async with opened(rlctl.home, run, size=(120, 70)) as ui:
        await ui.press("2")
        calls = ("call 2 sequence 2", "▎Help.", "▎logit_bias is not", "extends call 1", "▎[/b]\\x07", "▎ef")
        await ui.sees("4 calls", *calls)
        await ui.press("c")
        await ui.sees("log-probability", *calls)
        await ui.press("down")
        await ui.sees("▎error", "▎KeyError: [bold]\\x1b[31m", no=["▎Help."])
