"""The examples of docs/extending.md work when they are added to a copy of rlctl as the page says."""

import re

import pytest

from tests.docs.pages import DOCS, ROOT, code_blocks, prose
from tests.support.models import make_model
from tests.support.recipes import write_recipe

# For each registry: the import, and the entry with the text that it goes before.
REGISTRATIONS = {
    "config/algorithms/registry.py": (
        "config.algorithms.raft import RaftSettings",
        "| RaftSettings",
        "| PpoS",
    ),
    "rewards/registry.py": ("rewards.contains import ContainsReward", "| ContainsReward", "| ExactReward"),
    "engine/models/architectures/registry.py": (
        "engine.models.architectures import ministral",
        '"ministral": ministral.MINISTRAL,',
        '"llama":',
    ),
    "engine/chat/tool_formats/registry.py": (
        "engine.chat.tool_formats import tagged",
        "tagged.FORMAT,",
        "hermes.FORMAT",
    ),
}
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
ANSWER = "\ufffd"  # how half of a random model's bytes decode
TOOL = '''
def ping() -> str:
    """Answer."""
    return "pong"
'''


def extend(package):
    for block in code_blocks(DOCS / "extending.md"):
        (package / block.file_name.removeprefix("rlctl/")).write_text(block.text)
    for name, (imported, entry, following) in REGISTRATIONS.items():
        source = (package / name).read_text().replace(following, f"{entry} {following}")
        (package / name).write_text(f"from rlctl.{imported}\n{source}")


def test_a_run_uses_the_new_algorithm_reward_architecture_and_tool_call_format(
    restarted_rlctl, installed, tmp_path
):
    rlctl = restarted_rlctl
    extend(installed / "rlctl")
    rlctl("daemon", "stop")
    rlctl("daemon", "start", cwd=installed)
    recipe = write_recipe(
        tmp_path,
        make_model(tmp_path / "model", "ministral", TEMPLATE),
        TOOL,
        [{"question": f"{number}?", "answer": ANSWER} for number in range(6)],
        algorithm={"type": "raft", "keep_best": 2},
        reward=[{"type": "contains"}],
        tool=[{"type": "python", "path": "reward.py", "function": "ping"}],
        rollout={"true_on_policy": True, "samples_per_prompt": 16, "max_response_tokens": 2},
    )
    plan = rlctl.json("check", recipe, cwd=installed)
    assert (plan["tool_format"], plan["model"]["tuned"]) == ("tagged", True)

    run = rlctl.submit(recipe, cwd=installed)
    assert rlctl.json("wait", run)["state"] == "succeeded"
    (metrics,) = rlctl.json("metrics", run)
    assert metrics["logprob_gap/max"] == 0 and metrics["grad_norm"] > 0
    samples = rlctl.json("samples", run, "--step=1", "--limit=48")
    assert {sample["reward"] for sample in samples} == {0, 1}
    assert all(sample["reward"] == (ANSWER in sample["response"]) for sample in samples)
    assert sum(sample["advantage"] == 1 for sample in samples) == 3 * 2
    rlctl("rm", run)  # the next daemon does not know this recipe


@pytest.mark.parametrize("page", ["architecture.md", "extending.md", "contributing.md"])
def test_every_path_that_a_page_on_the_internals_names_exists(page):
    paths = re.findall(r"`((?:rlctl|engine|daemon|tests)/[\w/.]*)`", prose(DOCS / page))
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
