"""SFT and DPO on the user's data: which tokens are learnt, and the gradient against a plain one."""

import pytest
import torch
from transformers import AutoTokenizer

from rlctl.engine.data.prompts import Prompts
from rlctl.run.checkpoints import CheckpointFolder, best
from rlctl.run.plan import Plan
from tests.support import local, reference
from tests.support.algorithms import NO_ROLLOUT, recipe_of
from tests.support.models import EOS, load_plain, make_model
from tests.support.recipes import write_recipe, write_rows
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance, distributions
from tests.support.refusals import refused

CHAT = "{% for m in messages %}[{{ m.role }}]CONTENT</s>\n{% endfor %}"
CHAT += "{% if add_generation_prompt %}[assistant]OPEN{% endif %}"


def said(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def chat_model(folder, content="{{ m.content }}", opening=""):
    return make_model(
        folder / "model", template=CHAT.replace("CONTENT", content).replace("OPEN", opening), stops=0
    )


def supervised(folder, model, rows, kind="sft", **tables):
    return write_recipe(
        folder, model, rows=rows, algorithm={"type": kind}, rollout=NO_ROLLOUT, reward=None, **tables
    )


def episodes(folder, model, row, kind="sft", **tables):
    """Each as text, with what is learnt in braces."""
    run = local.stage(supervised(folder, model, [row], kind, **tables))
    decode = AutoTokenizer.from_pretrained(model).decode
    return [
        "".join(("{%s}" if part.role == "model" else "%s") % decode(part.tokens) for part in episode)
        for episode in Prompts(run.prompts("train"))[0].episodes
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": said("Q", "7")},
        {"messages": said("Q", "7"), "answer": "8"},
        {"prompt": "Q", "completion": "7"},
        {"prompt": said("Q"), "completion": said("", "7")[1:]},
        {"question": "Q", "answer": 7},
    ],
)
def test_sft_learns_the_completion_and_its_end_in_any_shape_of_row(row, tmp_path):
    assert episodes(tmp_path, chat_model(tmp_path), row) == ["[user]Q</s>\n[assistant]{7</s>}"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": said("Q"), "chosen": said("", "A")[1:], "rejected": said("", "B")[1]},
        {"prompt": "Q", "chosen": said("Q", "A"), "rejected": said("Q", "B")},
        {"chosen": said("Q", "A"), "rejected": said("Q", "B")},
        {"messages": said("Q", "A"), "rejected_response": "B"},
    ],
)
def test_dpo_reads_a_pair_in_any_shape_of_row(row, tmp_path):
    found = episodes(tmp_path, chat_model(tmp_path), row, "dpo", data={"system": "S"})
    assert found == [f"[system]S</s>\n[user]Q</s>\n[assistant]{{{completion}</s>}}" for completion in "AB"]


def test_each_turn_is_learnt_after_just_the_prompt_that_the_model_would_get(tmp_path):
    row = {"messages": said("Q", "<think>t</think>A", "R", "<think>u</think>B")}
    first, rest = "[user]Q</s>\n[assistant]", "\n[user]R</s>\n[assistant]{<think>u</think>B</s>}"
    assert episodes(tmp_path, chat_model(tmp_path), row) == [first + "{<think>t</think>A</s>}" + rest]
    forgetful = chat_model(tmp_path, "{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    assert episodes(tmp_path, forgetful, row) == [first + "{<think>t</think>A</s>}", first + "A</s>" + rest]
    opened = chat_model(tmp_path, "{{ m.content.split('</think>')[-1] }}", "<think>")
    assert episodes(tmp_path, opened, row)[0] == first + "<think>{t</think>A</s>}"


def test_a_base_model_learns_to_stop_too(model, tmp_path):
    row, plain = {"prompt": "Q:", "completion": " A"}, {"chat_template": "none"}
    assert episodes(tmp_path, model, row, data=plain) == ["<s>Q:{ A</s>}"]


@pytest.mark.parametrize(
    ("kind", "row", "place", "values"),
    [
        ("sft", {"messages": said("Q")}, "line 1", ["completion", "data.response_key"]),
        ("sft", {"prompt": "Q", "response": " "}, "line 1", ["'response'", "empty"]),
        ("sft", {"messages": said("", "A")[1:]}, "line 1", ["'messages'", "prompt"]),
        ("dpo", {"prompt": "Q", "chosen": "A"}, "line 1", ["data.rejected_key", "chosen"]),
        ("dpo", {"chosen": said("Q", "A"), "rejected": said("R", "B")}, "line 1", ["'rejected'", "'chosen'"]),
        ("dpo", {"prompt": "Q", "chosen": "A", "rejected": "A"}, "data.train", [1, "chosen", "rejected"]),
        ("sft", {"prompt": "Q", "response": "A" * 600}, "data.max_example_tokens", [512]),
    ],
)
def test_a_row_that_cannot_be_learnt_is_refused(kind, row, place, values, model, tmp_path):
    with refused(place, *values):
        local.stage(supervised(tmp_path, model, [row], kind))


def test_a_long_example_is_dropped_and_counted(model, tmp_path):
    rows = [{"prompt": "Q", "response": "A" * length} for length in (5, 99, 6)]
    plan = Plan.read(local.stage(supervised(tmp_path, model, rows, data={"max_example_tokens": 50})).plan)
    assert (plan.rows, plan.completions, [item.count for item in plan.dropped]) == (2, ["AAAAA</s>"], [1])
    assert "line 2" in plan.dropped[0].places[0]


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_sft_has_the_gradient_of_transformers_own_loss(architecture, model_of, tmp_path):
    model = make_model(
        tmp_path / "model", architecture, CHAT.replace("CONTENT", "{{ m.content }}").replace("OPEN", "")
    )
    rows = [{"messages": said("Q", "one")}, {"messages": said("Q", "two", "And?", "three, and more")}]
    train = GRADIENT_IN_CHECKPOINT | {"batch_size": 2, "micro_batch_tokens": 40}
    result = local.run(supervised(tmp_path, model, rows, train=train))
    elsewhere = write_rows(tmp_path / "other.jsonl", [{"messages": said("R", "four")}])
    evaluated = local.run(
        tmp_path / "recipe.toml", f"data.train={elsewhere}", f"data.eval={tmp_path}/rows.jsonl"
    )

    tokens, labels = torch.full((2, 99), EOS), torch.full((2, 99), -100)
    for row, sample in enumerate(result.samples(1)):
        own = [
            (token, token if part.role == "model" else -100)
            for part in sample.segments
            for token in part.tokens
        ]
        tokens[row, : len(own)], labels[row, : len(own)] = torch.tensor(own).T
    loss = (plain := load_plain(model))(tokens, labels=labels).loss
    assert result.metrics[1]["trained_tokens"] == len("onetwothree, and more") + 3
    assert (
        result.metrics[1]["loss"] == pytest.approx(loss.item(), abs=1e-5) == evaluated.metrics[0]["eval/loss"]
    )
    assert distance(result.tensors(1, "exp_avg"), reference.gradients(plain, loss)) < 1e-4


@pytest.mark.parametrize(("architecture", "budget"), [("qwen3", 1), ("qwen3", 200), ("gpt2", 200)])
def test_dpo_has_the_plain_gradient_at_any_token_budget(architecture, budget, model_of, tmp_path):
    train = GRADIENT_IN_CHECKPOINT | {"steps": 2, "batch_size": 5, "micro_batch_tokens": budget}
    result, model = (
        local.run(recipe_of("dpo", tmp_path, model_of, architecture, train=train)),
        model_of(architecture),
    )
    policy, start = reference.with_weights(model, result.tensors(1)), load_plain(model)
    ratios = [
        reference.chosen(distributions(policy, [pair]) - distributions(start, [pair]), [pair]).sum()
        for pair in reference.pairs_of(result.samples(2))
    ]
    margins = 0.1 * (torch.stack(ratios[::2]) - torch.stack(ratios[1::2]))
    loss = -torch.sigmoid(margins).log().mean()
    assert [sample.selection for sample in result.samples(2)] == ["selected", "rejected"] * 5
    assert result.metrics[1]["loss"] == pytest.approx(0.693147, abs=1e-5)
    assert result.metrics[2]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert result.metrics[2]["dpo/margin"] == pytest.approx(margins.mean().item(), abs=1e-4)
    assert distance(result.tensors(2, "exp_avg"), reference.gradients(policy, loss)) < 1e-4


def test_the_best_step_has_the_lowest_loss_unless_there_is_a_reward(model_of, tmp_path):
    recipe = recipe_of("sft", tmp_path, model_of, eval={"every_steps": 1})
    result = local.run(recipe)
    assert result.metrics[3]["eval/loss"] < result.metrics[1]["eval/loss"]
    assert best(CheckpointFolder(result.folder.checkpoints).manifests(), 1) == [3]
    rewarded = local.run(recipe, "reward=[{type='length'}]", "rollout.max_response_tokens=9")
    scores = {item.step: item.score for item in CheckpointFolder(rewarded.folder.checkpoints).manifests()}
    assert scores[3] == rewarded.metrics[3]["eval/reward"]
    assert rewarded.metrics[3]["eval/loss"] == result.metrics[3]["eval/loss"]


@pytest.mark.parametrize(
    "keys", [{}, {"response_key": "response", "answer_key": "answer"}], ids=["detected", "named"]
)
def test_a_held_out_rows_answer_is_not_taken_for_its_completion(keys, model, tmp_path):
    write_rows(tmp_path / "test.jsonl", [{"prompt": "R", "answer": "4"}])
    recipe = supervised(tmp_path, model, [{"prompt": "Q", "response": "So 4."}], data=keys)
    changes = (
        f"data.eval={tmp_path / 'test.jsonl'}",
        "reward=[{type='exact'}]",
        "rollout.max_response_tokens=9",
    )
    figures = local.run(recipe, *changes).metrics[1]
    assert "eval/reward" in figures and "eval/loss" not in figures
