"""Episodes on the real sampler and trainer: ids, masks, the cache between turns, exactness and resuming."""

import array

import pytest
import torch

from rlctl.engine import devices
from rlctl.engine.inference.native.model_runner import ModelRunner
from tests.support import local
from tests.support.cli import without_timings
from tests.support.local import ACCELERATORS
from tests.support.models import load_plain, make_model, make_tokenizer
from tests.support.plays import environment, function, make_caller, tool_recipe
from tests.support.recipes import write_rows
from tests.support.reference import distance
from tests.support.refusals import refused

WORLD = [environment(turns=4, width=16)]
EXACT = {"true_on_policy": True, "prompts_per_step": 2, "samples_per_prompt": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One token in three ends a turn, so most of an episode's length comes from the environment."""
    return make_model(tmp_path_factory.mktemp("terse"), stops=85)


def tokens_of(sample):
    return [token for segment in sample.segments for token in segment.tokens]


def test_only_the_models_own_tokens_are_trained_on_in_just_their_context(model, tmp_path):
    train, reward = {"betas": [0.0, 0.0], "max_grad_norm": 1e9}, [{"type": "environment"}]
    result = local.run(tool_recipe(tmp_path, model, WORLD, rollout=EXACT, train=train, reward=reward))
    plain, samples, tokenizer, loss = load_plain(model), result.samples(1), make_tokenizer(), 0
    own = [
        torch.tensor([part.role == "model" for part in one.segments for _ in part.tokens]) for one in samples
    ]
    for sample, mask in zip(samples, own, strict=True):
        tokens = torch.tensor(tokens_of(sample))
        logprobs = plain(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[mask[1:], 0]
        assert logprobs.tolist() == pytest.approx(
            array.array("f", sample.arrays["sampler_logprob"]).tolist(), abs=1e-4
        )
        loss -= sample.advantage * logprobs.sum() / sum(map(sum, own))
    loss.backward()
    assert (
        distance(result.tensors(1, "exp_avg"), {name: one.grad for name, one in plain.named_parameters()})
        < 1e-5
    )
    turns = [part.tokens for one in samples for part in one.segments if part.role == "model"]
    assert len(turns) > 3 * len(samples) and result.metrics[1]["trained_tokens"] == sum(map(len, turns))
    # Random bytes are no text, so encoding a turn again would have changed it.
    assert any(tokenizer.encode(tokenizer.decode(turn), add_special_tokens=False) != turn for turn in turns)


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_a_turn_reuses_the_last_ones_cache_and_is_the_same_if_it_cannot(
    accelerator, model, tmp_path, monkeypatch
):
    resources = {"accelerator": accelerator}
    recipe, computed = tool_recipe(tmp_path, model, WORLD, rollout=EXACT, resources=resources), []
    next_tokens = ModelRunner._next_tokens

    def counting(self, drafts, packing, *rest):
        computed.append(len(packing.tokens))
        return next_tokens(self, drafts, packing, *rest)

    monkeypatch.setattr(ModelRunner, "_next_tokens", counting)
    unconstrained = local.run(recipe)
    samples, prefilled = unconstrained.samples(1), unconstrained.metrics[1]["prefill_tokens"]
    # A turn's stop token goes in with the result that follows it.
    between = sum(1 + len(part.tokens) for one in samples for part in one.segments if part.role == "tool")
    prompts = [len(one.segments[0].tokens) for one in samples]
    assert between + sum(prompts) // 3 <= prefilled == sum(computed) <= between + sum(prompts)

    for kind in (devices.Device, devices.Cuda):
        monkeypatch.setattr(kind, "spare_memory", lambda self: 0)
    for changes in ([], ["rollout.max_batch_size=2", "train.micro_batch_tokens=40"]):
        tight = local.run(recipe, *changes)
        assert tight.metrics[1]["prefill_tokens"] > prefilled and tight.samples(1) == samples
        assert tight.metrics[1]["logprob_gap/max"] == unconstrained.metrics[1]["logprob_gap/max"] == 0


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "distill", "sdpo"])
def test_each_algorithm_trains_on_episodes_with_no_gap(algorithm, accelerator, model, model_of, tmp_path):
    tables = {
        "algorithm": {"type": algorithm},
        "train": {"steps": 2},
        "resources": {"accelerator": accelerator},
    }
    tables["algorithm"] |= (
        {"success_score": 0.0, "solution_template": "{solution}"} if algorithm == "sdpo" else {}
    )
    teachers = [{"path": str(model_of("llama"))}] if algorithm == "distill" else None
    result = local.run(tool_recipe(tmp_path, model, WORLD, rollout=EXACT, teacher=teachers, **tables))
    for step in (result.metrics[1], result.metrics[2]):
        assert step["logprob_gap/max"] == 0 and step["grad_norm"] > 0 and step["episode/turns"] > 3
    if teachers:
        sample = result.samples(1)[0]
        tokens = torch.tensor(tokens_of(sample))
        mask = torch.tensor([part.role == "model" for part in sample.segments for _ in part.tokens])
        wanted = (
            load_plain(model_of("llama"))(tokens[None])
            .logits[0, :-1]
            .log_softmax(-1)
            .gather(1, tokens[1:, None])
        )
        found = array.array("f", sample.arrays["teacher_logprob"]).tolist()
        assert found == pytest.approx(wanted[mask[1:], 0].tolist(), abs=1e-4 if accelerator == "cpu" else 0.2)


@pytest.mark.landlock
@pytest.mark.parametrize(
    ("architecture", "tools", "crashes"),
    [("qwen3", [function("add"), {"type": "code"}], [2, 3]), ("capped_gemma2", [function("add")], [4])],
    ids=["paged", "padded"],
)
def test_a_primed_run_with_tools_resumes_bit_for_bit(architecture, tools, crashes, tmp_path):
    write_rows(tmp_path / "format.jsonl", [{"prompt": f"Say {n}.", "response": str(n)} for n in range(5)])
    recipe = tool_recipe(
        tmp_path,
        make_caller(tmp_path / "model", architecture),
        tools,
        rollout={"prompts_per_step": 2, "samples_per_prompt": 3, "max_response_tokens": 80},
        priming={"data": "format.jsonl", "steps": 2, "batch_size": 2, "lr": 1e-3},
        train={"steps": 4, "schedule": "linear"},
        checkpoint={"every_steps": 1},
        data={"eval": "rows.jsonl"},
        eval={"max_prompts": 1},
    )
    folder = local.stage(recipe)
    unbroken = local.attempt(local.copy_of(folder))
    steps = [unbroken.metrics[step] for step in range(1, 5)]
    assert [step["lr"] for step in steps] == [1e-3, 5e-4, 1e-3, 5e-4]
    assert ["eval/reward" in step for step in steps] == [False, True, False, True]
    assert [bool(step.get("tools/calls")) for step in steps] == [False, False, True, True]
    assert {one.finish for one in unbroken.samples(2)} == {"data"}

    for after in crashes:
        local.crash(folder, after)
    resumed = local.attempt(folder)
    assert distance(resumed.tensors(4), unbroken.tensors(4)) == 0 and resumed.samples(4) == unbroken.samples(
        4
    )
    assert without_timings([resumed.metrics[4]]) == without_timings([unbroken.metrics[4]])


def test_sft_learns_with_the_tools_in_its_prompts_and_is_evaluated_with_them(model, tmp_path):
    rollout = {"prompts_per_step": None, "samples_per_prompt": None, "max_response_tokens": 20}
    tables = {"algorithm": {"type": "sft"}, "train": {"batch_size": 2}, "episode": {"describe_tools": True}}
    data, rows = {"eval": "rows.jsonl", "max_prompt_tokens": None}, [{"prompt": "Go.", "response": "No."}]
    result = local.run(
        tool_recipe(tmp_path, model, [function("add")], rollout=rollout, data=data, rows=rows, **tables)
    )
    assert "Add two numbers." in result.samples(1)[0].prompt and result.metrics[1]["eval/episode/turns"] == 1


@pytest.mark.parametrize(
    ("change", "place", "values"),
    [
        ("algorithm.type=rft", "tool", ["rft"]),
        ("priming={data='rows.jsonl', steps=1}", "priming.steps", ["train.steps"]),
        ("data.max_prompt_tokens=300", "rollout.max_response_tokens", [300, 512, "data.max_prompt_tokens"]),
        ("tool=[]", "reward", ["[[tool]]", "environment"]),
    ],
)
def test_settings_that_cannot_work_are_refused(change, place, values, model, tmp_path):
    with refused(place, *values):
        local.stage(tool_recipe(tmp_path, model, WORLD, reward=[{"type": "environment"}]), change)
