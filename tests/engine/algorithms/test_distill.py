"""On-policy distillation and self-distillation, from a recipe, against plain implementations."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer

from rlctl.engine.devices import Device
from rlctl.engine.models.teacher_outputs import TeacherOutputs
from rlctl.errors import RlctlError
from tests.support import local, reference
from tests.support.algorithms import ROWS, recipe_of
from tests.support.models import EOS, VOCABULARY, load_plain, make_model
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance, distributions
from tests.support.refusals import assert_names, refused


def plain_kl(first, second):
    return (first * (first / second).log()).sum(1)


def plain_jsd(p, q, alpha):
    mixture = (1 - alpha) * p + alpha * q
    return (1 - alpha) * plain_kl(p, mixture) + alpha * plain_kl(q, mixture)


def plain_divergence(kind, own, theirs, pairs):
    d, (top, where) = reference.chosen(own - theirs, pairs), theirs.topk(32)
    top, own_top = top.clamp(min=-5), own.gather(1, where).clamp(min=-5)
    return {
        "k1": d,
        "abs": d.abs(),
        "k2": d**2 / 2,
        "k3": (-d).exp() + d - 1,
        "top_k_kl": (top.exp() * (top - own_top)).sum(1),
        "forward_kl": plain_kl(theirs.exp(), own.exp()),
        "reverse_kl": plain_kl(own.exp(), theirs.exp()),
        "jsd": plain_jsd(own.exp(), theirs.exp(), 0.3),
    }[kind]


def distilling(folder, model, teacher, **algorithm):
    return write_recipe(
        folder,
        model,
        algorithm={"type": "distill"} | algorithm,
        teacher=[{"path": str(teacher)}],
        train=GRADIENT_IN_CHECKPOINT | {"micro_batch_tokens": 90},
    )


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(Device, "logits_per_chunk", 1)  # 16 rows


@pytest.mark.parametrize(
    ("kind", "as_advantage"),
    [
        *((kind, False) for kind in ("abs", "k2", "k3", "top_k_kl", "forward_kl", "reverse_kl", "jsd")),
        *((kind, True) for kind in ("k1", "k3")),
    ],
)
def test_each_loss_has_the_plain_gradient(kind, as_advantage, model, model_of, tmp_path, small_chunks):
    settings = {"divergence": kind, "policy_gradient": as_advantage, "min_logprob": -5.0, "jsd_alpha": 0.3}
    settings |= {"max_divergence": 1.0, "task_rewards": True, "estimator": "reinforce", "distill_coef": 2.0}
    result = local.run(distilling(tmp_path, model, model_of("llama"), **settings), "rollout.temperature=0.8")

    student, samples = load_plain(model), result.samples(1)
    pairs = reference.pairs_of(samples)
    own, theirs = (
        distributions(student, pairs, 0.8),
        distributions(load_plain(model_of("llama")), pairs).detach(),
    )
    divergence = plain_divergence(kind, own, theirs, pairs).clamp(-1, 1)
    ratio = ((logprobs := reference.chosen(own, pairs)) - logprobs.detach()).exp()
    rewards = torch.tensor([sample.reward for sample in samples for _ in sample.segments[1].tokens])
    loss = (-rewards * ratio + 2 * (divergence.detach() * ratio if as_advantage else divergence)).mean()

    assert result.metrics[1]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert result.metrics[1]["divergence"] == pytest.approx(divergence.mean().item(), abs=1e-5)
    assert distance(result.tensors(1, "exp_avg"), reference.gradients(student, loss)) < 1e-4
    assert torch.allclose(
        reference.array(samples, "teacher_logprob"), reference.chosen(theirs, pairs), atol=1e-4
    )


@pytest.mark.parametrize("accelerator", local.ACCELERATORS)
@pytest.mark.parametrize("name", ["distill", "distill-k1", "sdpo", "ppo"])
def test_it_is_exactly_on_policy(name, accelerator, model_of, tmp_path):
    tables = {"rollout": SHORT | {"true_on_policy": True}, "resources": {"accelerator": accelerator}}
    result = local.run(recipe_of(name, tmp_path, model_of, **tables), "train.steps=2", "data.eval=[]")
    assert [result.metrics[step]["logprob_gap/max"] for step in (1, 2)] == [0, 0]
    assert all(0 < result.metrics[step]["grad_norm"] < 1e3 for step in (1, 2))


@pytest.mark.parametrize("name", ["distill", "distill-k1"])
def test_a_column_picks_each_rows_teacher(name, model, model_of, tmp_path):
    recipe = recipe_of(name, tmp_path, model_of, rollout=SHORT)
    result = local.run(recipe, "train.steps=1", "rollout.prompts_per_step=6")
    teachers, divergences = {"a": load_plain(model_of("llama")), "b": load_plain(model_of("gpt2"))}, []
    student = load_plain(model)
    for one in [*result.samples(1), *result.samples(0, eval=True)]:
        pairs = reference.pairs_of([one])
        theirs = distributions(teachers[ROWS[one.row - 1]["data_source"]], pairs)
        assert torch.allclose(
            reference.array([one], "teacher_logprob"), reference.chosen(theirs, pairs), atol=1e-4
        )
        divergences += [plain_kl(distributions(student, pairs).exp(), theirs.exp())] * one.eval
    assert result.metrics[0]["eval/divergence"] == pytest.approx(
        torch.cat(divergences).mean().item(), abs=1e-5
    )


def test_with_no_reward_and_one_sample_the_divergence_falls(model, model_of, tmp_path):
    tables = {"algorithm": {"type": "distill"}, "teacher": [{"path": str(model_of("llama"))}], "reward": None}
    tables |= {"rollout": SHORT | {"samples_per_prompt": 1}, "train": {"steps": 20, "lr": 1e-2}}
    result = local.run(write_recipe(tmp_path, model, data={"eval": "rows.jsonl"}, **tables))
    assert result.metrics[20]["eval/divergence"] < 0.7 * result.metrics[0]["eval/divergence"]
    assert [name for name in result.metrics[20] if "reward/" in name or name == "eval/reward"] == []
    assert {(sample.reward, sample.error) for sample in result.samples(1)} == {(None, None)}


@pytest.mark.parametrize(("own", "theirs"), [(260, 400), (280, 260)])
@pytest.mark.parametrize("kind", ["forward_kl", "k2"])
def test_logits_that_stand_for_no_token_are_left_out(kind, own, theirs, tmp_path):
    student = make_model(tmp_path / "student", vocab_size=own)
    teacher = make_model(tmp_path / "teacher", "llama", vocab_size=theirs)
    result = local.run(distilling(tmp_path, student, teacher, divergence=kind))
    assert 0 < result.metrics[1]["grad_norm"] < 1e3
    real = [sample for sample in result.samples(1) if max(sample.segments[1].tokens) < VOCABULARY]
    assert real and (own == 260 or len(real) < 12)
    pairs = reference.pairs_of(real)
    p, q = (distributions(load_plain(folder), pairs, width=VOCABULARY) for folder in (student, teacher))
    assert torch.allclose(reference.array(real, "teacher_logprob"), reference.chosen(q, pairs), atol=1e-4)
    if kind == "forward_kl":
        assert torch.allclose(reference.array(real, "divergence"), plain_kl(q.exp(), p.exp()), atol=1e-4)


def test_a_run_on_the_fused_kernels_has_the_gradient_of_one_on_torchs(tmp_path, monkeypatch, small_chunks):
    """Without a GPU, the kernels run in Triton's interpreter."""
    student = make_model(tmp_path / "student", vocab_size=280)
    teacher = make_model(tmp_path / "teacher", "llama", vocab_size=400)
    recipe = distilling(tmp_path, student, teacher, divergence="jsd", entropy_coef=0.1)
    on_gpu = torch.cuda.is_available()
    overrides = [f"resources.accelerator={'gpu' if on_gpu else 'cpu'}", "rollout.prompts_per_step=1"]
    results = []
    for is_fused in (True, False):
        monkeypatch.setattr(TeacherOutputs, "is_fused", is_fused)
        results.append(local.run(recipe, *overrides))
    fused, plain = results
    assert fused.metrics[1]["logprob_gap/max"] < 1e-5
    assert distance(fused.tensors(1, "exp_avg"), plain.tensors(1, "exp_avg")) < (2e-2 if on_gpu else 1e-4)
    for name in ("divergence", "teacher_logprob"):
        assert torch.allclose(*(reference.array(result.samples(1), name) for result in results), atol=1e-4)


def test_no_more_logits_than_a_chunks_are_ever_made(model, model_of, tmp_path, small_chunks):
    class Watch(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, arguments, options=None):
            out = function(*arguments, **options or {})
            if isinstance(out, torch.Tensor) and out.dim() == 2 and out.shape[1] == VOCABULARY:
                Watch.rows = max(Watch.rows, len(out) * (len(out) != 48))  # that is the output layer
            return out

    folder = local.stage(distilling(tmp_path, model, model_of("llama")), "train.micro_batch_tokens=9999")
    with Watch():  # from the first request on, which leaves out the probes at start-up
        result = local.attempt(
            folder, before_call=lambda method, *_: method == "sample" and setattr(Watch, "rows", 0)
        )
    assert Watch.rows == 16 < result.metrics[1]["trained_tokens"] / 4


def swap_two_ids(folder):
    table = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = table["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(table))


def test_check_refuses_a_teacher_that_cannot_teach(model, model_of, tmp_path):
    swap_two_ids(other := make_model(tmp_path / "other", "llama"))
    short, twin = (
        make_model(tmp_path / "short", "llama", max_position_embeddings=40),
        make_model(tmp_path / "twin"),
    )
    for teacher, (place, *values) in {
        other: ("teacher.0.path", "tokenizer", 2, "'a'", "'b'"),
        short: ("rollout.max_response_tokens", "teacher", 40),
        twin: ("teacher.0.path", "algorithm.task_rewards"),
        tmp_path / "none": ("teacher.0.path", tmp_path / "none"),
    }.items():
        with refused(place, *values):
            local.stage(distilling(tmp_path, model, teacher))
    local.stage(distilling(tmp_path, model, twin, task_rewards=True))


def test_check_refuses_a_row_that_has_no_teacher(model_of, tmp_path):
    recipe = recipe_of("distill", tmp_path, model_of)
    with refused("data.train, row 2", "'data_source'", "'b'", "teacher"):
        local.stage(recipe, "teacher.1.key=c")
    with refused("rows.jsonl, line 1", "'topic'", "data.teacher_key"):
        local.stage(recipe, "data.teacher_key=topic")


def test_a_teacher_that_was_overwritten_is_noticed(model, tmp_path):
    folder = local.stage(distilling(tmp_path, model, make_model(tmp_path / "teacher", "llama")))
    make_model(tmp_path / "teacher", "llama", initializer_range=0.2)
    with refused("teacher.0.path", tmp_path / "teacher", kind=RlctlError):
        local.attempt(folder)


def test_self_distillation_equals_a_plain_one(model, model_of, tmp_path, small_chunks):
    templates = {
        "solution_template": "{prompt} S:{solution}",
        "feedback_template": "F:{feedback} {prompt} {x}",
    }
    train = GRADIENT_IN_CHECKPOINT | {"steps": 2, "updates_per_step": 1, "lr": 0.01}
    recipe = recipe_of("sdpo", tmp_path, model_of, algorithm=templates | {"top_k": 20}, train=train)
    result = local.run(
        recipe,
        "rollout.temperature=0.9",
        "rollout.prompts_per_step=6",
        "algorithm.success_score=0.7",
        "data.eval=[]",
    )
    rewards, tokenizer = {}, AutoTokenizer.from_pretrained(model)
    exec((tmp_path / "reward.py").read_text(), rewards)

    samples, own_pairs, their_pairs, kinds = result.samples(2), [], [], []
    for one in samples:
        others = [other for other in samples if other.group == one.group and other is not one]
        finished = [other for other in others if other.response.strip() and other.finish == "stop"]
        best = max(finished, key=lambda other: other.reward, default=None)
        is_solved = best is not None and best.reward >= 0.7
        question, feedback = (
            ROWS[one.row - 1]["question"],
            rewards["compute_score"](0, one.response, 0, 0)["feedback"],
        )
        kinds.append("solution" if is_solved else "feedback" if feedback else "nothing")
        text = f"{question} S:{best.response.strip()}" if is_solved else f"F:{feedback} {question} {{x}}"
        if kinds[-1] != "nothing":
            own_pairs += reference.pairs_of([one])
            prompt = tokenizer.encode(f"<s>[user]{text}[assistant]", add_special_tokens=False)
            their_pairs.append((prompt, one.segments[1].tokens))
    start, after = dict(load_plain(model).named_parameters()), result.tensors(1)
    student = reference.with_weights(model, after)
    teacher = reference.with_weights(model, {name: 0.7 * start[name] + 0.3 * after[name] for name in start})
    p, q = (
        distributions(student, own_pairs, 0.9).exp(),
        distributions(teacher, their_pairs, 0.9).exp().detach(),
    )
    p, q = (whole.gather(1, p.topk(20).indices) for whole in (p, q))
    loss = plain_jsd(*(torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) for top in (p, q)), 0.5).mean()

    assert result.metrics[2]["loss"] == pytest.approx(loss.item(), rel=1e-3)
    assert distance(result.tensors(2, "exp_avg"), reference.gradients(student, loss)) < 1e-3
    for kind in ("solution", "feedback", "nothing"):
        assert result.metrics[2][f"sdpo/{kind}"] == kinds.count(kind) / 24 > 0


def test_a_teachers_prompt_that_is_too_long_is_counted_and_not_trained_on(model_of, tmp_path):
    recipe = recipe_of("sdpo", tmp_path, model_of, data={"eval": None}, train={"steps": 1})
    result = local.run(recipe, "algorithm.max_teacher_prompt_tokens=9", may_fail=True)
    assert result.metrics[1]["sdpo/unfit"] == 1 - result.metrics[1]["sdpo/nothing"] > 0
    assert (result.state, result.metrics[1]["trained_tokens"]) == ("failed", 0)
    assert_names(result.end.reason, "step 1", "teacher")


def test_the_model_takes_on_its_teachers_stop_tokens(model_of, tmp_path):
    plan = local.plan_of(distilling(tmp_path, make_model(tmp_path / "base", stops=0), model_of("llama")))
    assert plan.model.stop_tokens == [EOS, *range(VOCABULARY - 15, VOCABULARY)]
    assert_names("\n".join(plan.notes), "teacher", plan.model.stop_tokens[1:])


def test_a_teacher_in_bfloat16_scores_as_the_same_model_does_as_the_policy(model, tmp_path):
    recipe = distilling(tmp_path, model, model, divergence="k1", task_rewards=True)
    samples = local.run(recipe, "model.dtype=bfloat16", "rollout.true_on_policy=false").samples(1)
    own, theirs = (reference.array(samples, name) for name in ("sampler_logprob", "teacher_logprob"))
    assert torch.allclose(own, theirs, atol=0.05)
