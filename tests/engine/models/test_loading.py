"""Weights from a model's files, and back into their layout, against transformers and the files themselves."""

import json
import shutil

import msgspec
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlctl.engine.jobs import export
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.workers.roles import open_worker
from rlctl.errors import RlctlError
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.plan import Plan, SourceRun
from tests.support import local, reference
from tests.support.local import ACCELERATORS
from tests.support.models import ARCHITECTURES, load_plain, make_model
from tests.support.own_code import make_own_model
from tests.support.recipes import write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance
from tests.support.refusals import assert_names, refused

_EXPERTS = ARCHITECTURES["llama"][1] | {"num_experts_per_tok": 2, "intermediate_size": 16}
OTHER_MOES = {
    "mixtral": _EXPERTS
    | {"num_local_experts": 11},  # its files name the layers otherwise, and 10 sorts before 2
    "glm4_moe": _EXPERTS | {"n_routed_experts": 4, "moe_intermediate_size": 16},  # it has a stored buffer
}


def in_files(folder):
    return {
        name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()
    }


def weights_of(worker, *, stored):
    weights = worker.inference.sender.policy_weights(stored=stored)
    return {name: tensor.cpu().clone() for name, tensor in weights}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in actual if not torch.equal(actual[name], expected[name])] == []


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "qwen3_moe", *OTHER_MOES])
def test_the_policy_is_given_as_transformers_holds_it_and_as_its_files_do(
    architecture, tmp_path, monkeypatch
):
    for name, sizes in OTHER_MOES.items():
        monkeypatch.setitem(ARCHITECTURES, name, (name, sizes))
    plain = load_plain(model := make_model(tmp_path / "model", architecture))
    for name, buffer in plain.named_buffers():
        buffer.normal_() if "correction" in name else None
    (model / "model.safetensors").unlink()
    plain.save_pretrained(model, max_shard_size="20KB")
    worker = local.loaded_worker(local.stage(write_recipe(tmp_path, model)))
    assert_same(weights_of(worker, stored=False), dict(plain.named_parameters()))
    assert_same(weights_of(worker, stored=True), in_files(model))
    assert len(list(model.glob("*.safetensors"))) > 2


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("train", ["lora.rank=4", 'train.offload=["parameters"]'])
def test_a_trained_moe_goes_to_a_server_as_it_is_exported(train, accelerator, model_of, tmp_path):
    model = model_of("qwen3_moe")
    recipe = write_recipe(tmp_path, model, train={"lr": 1e-2}, resources={"accelerator": accelerator})
    result = local.run(recipe, train, "model.dtype=bfloat16")
    export.run(str(result.folder.root), 1, str(tmp_path / "out"), None, {})
    worker = local.loaded_worker(result.folder)
    worker.restore(CheckpointFolder(result.folder.checkpoints).path(1))
    worker.release_device()
    actual = weights_of(worker, stored=True)
    assert {tensor.dtype for tensor in actual.values()} == {torch.bfloat16}
    assert distance(actual, in_files(tmp_path / "out")) < 3e-3 < 3e-2 < distance(actual, in_files(model))


def test_a_tied_weight_that_is_stored_twice_must_be_the_same_twice(model, tmp_path):
    path = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    stored, recipe = in_files(model), write_recipe(tmp_path, path.parent)
    save_file(stored := stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, path)
    assert_same(weights_of(local.loaded_worker(local.stage(recipe)), stored=True), stored)
    save_file(stored | {"lm_head.weight": stored["lm_head.weight"] + 1}, path)
    with refused(path.parent, "lm_head.weight", "tie_word_embeddings"):
        local.run(recipe)


def test_an_moe_that_lacks_an_expert_is_refused(model_of, tmp_path):
    path = shutil.copytree(model_of("qwen3_moe"), tmp_path / "model") / "model.safetensors"
    save_file(
        {name: tensor for name, tensor in in_files(path.parent).items() if "3.up_proj" not in name}, path
    )
    with refused("model.path", "experts.gate_up_proj"):
        local.stage(write_recipe(tmp_path, path.parent))


def test_an_evaluation_on_a_server_holds_no_model_and_can_still_give_its_weights(
    model, tmp_path, monkeypatch, any_server
):
    trained = local.run(write_recipe(tmp_path, model))
    tables = {"algorithm": {"type": "eval"}, "data": {"train": None, "eval": "rows.jsonl"}, "train": None}
    rollout = {"engine": "vllm", "prompts_per_step": None, "samples_per_prompt": None}
    plan = local.plan_of(write_recipe(tmp_path, model, rollout=rollout, **tables))
    plan = msgspec.structs.replace(plan, source=SourceRun("trained", str(trained.folder.root), "1"))
    monkeypatch.delattr(LanguageModel, "__init__")
    worker = open_worker(plan, "trainer", 0, None, {})
    worker.load_models(worker.tune(), CheckpointFolder(trained.folder.checkpoints).path(1))
    assert_same(load_file(worker.sender.pack_bucket(0, [0], tmp_path).path), trained.tensors(1))


def test_with_a_server_the_log_and_the_fingerprint_say_so(model, tmp_path, any_server):
    recipe = write_recipe(tmp_path, model)
    native, served = (
        open_worker(local.plan_of(recipe, f"rollout.engine={engine}"), "trainer", 0, None, {})
        for engine in ("native", "sglang")
    )
    assert_names(native.load_models(native.tune()).lines[0], "paged")
    lines, exact = served.load_models(served.tune())
    assert "paged" not in lines[0] and not exact
    assert_names("\n".join(lines), "on-policy", "sglang")
    assert native.fingerprint("policy") != served.fingerprint("policy")


@pytest.fixture(scope="module")
def custom_model(tmp_path_factory):
    return make_own_model(tmp_path_factory.mktemp("own"))


def test_a_models_own_code_runs_only_if_the_recipe_says_so(custom_model, model, tmp_path):
    folder = shutil.copytree(custom_model, tmp_path / "model")
    with (folder / "own.py").open("a") as code:
        code.write(f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    with refused("model.trust_remote_code"):
        local.stage(write_recipe(tmp_path, folder))
    recipe = write_recipe(tmp_path, model, algorithm={"type": "distill"}, teacher=[{"path": str(folder)}])
    with refused("teacher.0.trust_remote_code"):
        local.stage(recipe, "model.trust_remote_code=true")
    assert not (tmp_path / "ran").exists()
    assert local.run(recipe, "teacher.0.trust_remote_code=true").metrics[1]["divergence"] > 0
    assert (tmp_path / "ran").exists()


def test_a_model_with_its_own_code_trains_and_its_export_loads(custom_model, tmp_path, monkeypatch):
    def load(folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).eval()

    def built(folder):  # `from_pretrained` would leave its computed buffer empty
        plain = transformers.AutoModelForCausalLM.from_config(load(folder).config, trust_remote_code=True)
        plain.load_state_dict(in_files(folder))
        return plain.eval()

    folder = shutil.copytree(custom_model, tmp_path / "model")
    result = local.run(
        write_recipe(tmp_path, folder, train=GRADIENT_IN_CHECKPOINT), "model.trust_remote_code=true"
    )
    monkeypatch.setattr(reference, "load_plain", built)
    samples, actual = result.samples(1), result.tensors(1, "exp_avg")
    _, gradients = reference.first_step(
        folder, reference.pairs_of(samples), [sample.reward for sample in samples], 4
    )
    assert (
        distance(
            actual, {name: 0 * actual[name] if grad is None else grad for name, grad in gradients.items()}
        )
        < 1e-4
    )

    export.run(str(result.folder.root), 1, str(tmp_path / "out"), None, {})
    assert_same(load(tmp_path / "out").state_dict(), load(folder).state_dict() | result.tensors(1))
    (folder / "own.py").write_text("")
    with refused("model.path", folder, "code", kind=RlctlError):
        local.attempt(result.folder)


def test_code_is_fetched_from_the_hub_only_if_it_is_trusted(custom_model, tmp_path, monkeypatch):
    def download(name, allow_patterns, **_):
        (snapshot := tmp_path / ("0" * 40)).mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in custom_model.glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with refused("model.trust_remote_code"):
        local.stage(recipe := write_recipe(tmp_path, "org/own"))
    assert not list(tmp_path.glob("0*/*.py"))
    assert local.run(recipe, "model.trust_remote_code=true").state == "succeeded"


def test_a_tokenizer_with_its_own_code_needs_the_key_too(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    code = "import transformers\nclass OwnTokenizer(transformers.PreTrainedTokenizerFast): pass\n"
    (folder / "words.py").write_text(code)
    path, own = folder / "tokenizer_config.json", {"AutoTokenizer": [None, "words.OwnTokenizer"]}
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "OwnTokenizer", "auto_map": own})
    )
    with refused("model.trust_remote_code"):
        local.stage(recipe := write_recipe(tmp_path, folder))
    run = local.stage(recipe, "model.trust_remote_code=true")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.tokenizer, trust_remote_code=True)
    assert (type(tokenizer).__name__, Plan.read(run.plan).model.is_native) == ("OwnTokenizer", True)
