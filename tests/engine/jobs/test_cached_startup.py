"""What a check and a worker find out once and then take from the cache, with the same results."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlctl.config.load import recipe_file
from rlctl.config.schema.lora import Lora
from rlctl.engine.devices.triton_cache import choose_triton_cache
from rlctl.engine.kernels import matmul
from rlctl.engine.models import files, meta_model, tiling
from rlctl.engine.models.model_info import adapter_size, check_tensors, read_model_info
from rlctl.engine.rewards.pool import RewardPool
from rlctl.rewards.types import RewardInput, Truth
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.recipes import write_recipe
from tests.support.refusals import refused


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def own_model(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


def counted(monkeypatch, owner, name):
    """The calls that a function gets from here on."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or function(*given, **named))
    return calls


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def model_info_of(folder, **options):
    return read_model_info(folder, None, files.load_tokenizer(folder), **options)


def test_a_second_check_gives_the_same_plan_without_torch(model, tmp_path):
    recipe = write_recipe(tmp_path, model, lora={"rank": 2})
    program = """if True:
        import sys
        from pathlib import Path
        from rlctl.engine.jobs.check import check
        from rlctl.run.folder import RunFolder
        from rlctl.run.plan import Plan
        from rlctl.config.recipe import Recipe

        folder = RunFolder(Path(sys.argv[1]))
        first = Plan.read(folder.plan)
        check(Recipe.model_validate(first.recipe), first.demand, folder, first.notes)
        print(*{"torch", "peft", "sympy"} & sys.modules.keys())
    """
    folder = local.stage(recipe)
    first = Plan.read(folder.plan)
    second = subprocess.run([sys.executable, "-c", program, folder.root], stdout=subprocess.PIPE, check=True)
    assert second.stdout.strip() == b""
    assert msgspec.structs.replace(Plan.read(folder.plan), rendered_at=first.rendered_at) == first


def test_a_model_is_inspected_again_for_another_configuration_class_or_variable(own_model, monkeypatch):
    builds = counted(monkeypatch, meta_model, "_build")
    assert model_info_of(own_model) == model_info_of(own_model)
    assert len(builds) == 1
    assert model_info_of(own_model, kind=transformers.AutoModel).architecture == "Qwen3Model"
    edit(own_model / "config.json", max_position_embeddings=99)
    assert model_info_of(own_model).positions == 99
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    model_info_of(own_model)
    assert len(builds) == 4


def test_a_model_that_may_run_its_own_code_is_inspected_each_time(model, monkeypatch):
    builds = counted(monkeypatch, meta_model, "_build")
    assert model_info_of(model, trusted=True) == model_info_of(model, trusted=True)
    assert len(builds) == 2


def test_weights_that_change_after_a_check_get_a_new_fingerprint_and_are_checked_again(own_model):
    check_tensors(before := model_info_of(own_model))
    tensors = load_file(own_model / "model.safetensors")
    save_file(tensors | {"model.norm.weight": torch.ones(7)}, own_model / "model.safetensors")
    assert model_info_of(own_model).fingerprint != before.fingerprint
    for _ in range(2):
        with refused("model.path", "model.norm.weight", 7):
            check_tensors(before)


def test_an_adapter_is_counted_again_for_other_settings(model):
    plan, one_matrix = model_info_of(model), 48 + 6 * 32
    assert adapter_size(plan, Lora(rank=1, targets=["q_proj"])) == 2 * one_matrix
    assert adapter_size(plan, Lora(rank=3, targets=["q_proj"])) == 6 * one_matrix
    with refused("lora.targets"):
        adapter_size(plan, Lora(rank=3, targets=["absent"]))


def test_a_tokenizer_of_a_cached_class_is_the_one_that_transformers_chooses(own_model, tmp_path, monkeypatch):
    choices = counted(monkeypatch, transformers.AutoTokenizer, "from_pretrained")

    def saved(name):
        tokenizer = files.load_tokenizer(own_model)
        paths = map(Path, tokenizer.save_pretrained(tmp_path / name))
        return type(tokenizer).__name__, {path.name: path.read_bytes() for path in paths}

    for number, name in enumerate(["TokenizersBackend", "Qwen2Tokenizer", "GPT2Tokenizer"], 1):
        edit(own_model / "tokenizer_config.json", tokenizer_class=name)
        chosen = saved(f"chosen-{name}")
        assert chosen[0] == name
        assert saved(f"cached-{name}") == chosen
        assert len(choices) == number


def test_a_run_that_skips_the_matmul_probe_equals_one_that_makes_it(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tiling, "_SLOW_WEIGHTS", 0)
    probed, recipe = counted(monkeypatch, tiling, "batch_dependent"), write_recipe(tmp_path, model)
    first, second = local.run(recipe), local.run(recipe)
    assert len(probed) == 1
    torch.testing.assert_close(second.tensors(1), first.tensors(1), rtol=0, atol=0)


def test_matmuls_are_probed_again_for_another_size_dtype_cpu_thread_count_or_variable(tmp_path, monkeypatch):
    cpu, probed = tmp_path / "cpuinfo", []
    monkeypatch.setattr(tiling, "_CPU_INFO", cpu)
    monkeypatch.setattr(matmul, "is_batch_invariant", lambda size, like: probed.append(size))

    def is_probed(outputs=1024, dtype=torch.float32):
        probed.clear()
        projection = matmul.Projection(torch.nn.Linear(1024, outputs, device="meta"))
        assert tiling.sizes_to_tile([projection], torch.empty(0, dtype=dtype)) == {(1024, outputs, True)}
        return bool(probed)

    cpu.write_text("flags : avx2\ncpu MHz : 1000\n")
    assert is_probed()
    cpu.write_text("flags : avx2\ncpu MHz : 2000\n")
    assert not is_probed()
    assert is_probed(outputs=2048)
    assert is_probed(dtype=torch.bfloat16)
    cpu.write_text("flags : avx512f\n")
    assert is_probed()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert is_probed()
    monkeypatch.setenv("MKL_ENABLE_INSTRUCTIONS", "AVX2")
    assert is_probed()
    assert not is_probed()


@pytest.fixture
def math_pool(tmp_path, monkeypatch):
    """Makes pools whose processes run `on_import` as they import math-verify."""

    def make(on_import):
        hook = f"if event == 'import' and arguments[0] == 'math_verify': {on_import}"
        source = f"import sys, time\ndef hook(event, arguments):\n {hook}\nsys.addaudithook(hook)"
        (tmp_path / "sitecustomize.py").write_text(source)
        recipe = write_recipe(tmp_path, "org/model", reward=[{"type": "math", "timeout_seconds": 2}])
        return RewardPool(recipe_file.load(str(recipe)))

    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return make


async def test_a_math_parser_that_cannot_load_is_refused_at_the_start(math_pool):
    with refused("reward.0", "ZeroDivisionError"):
        await math_pool("1 / 0").__aenter__()


async def test_a_math_parser_that_has_loaded_before_loads_when_needed_outside_the_deadline(
    math_pool, tmp_path
):
    async with math_pool("pass"):
        pass
    loaded = tmp_path / "loaded"
    async with math_pool(f"open({str(loaded)!r}, 'w'); time.sleep(2)") as pool:
        assert (await pool.score(RewardInput(r"\boxed{12}", Truth("", "12", {})))).reward == 1
        assert not loaded.exists()
        assert (await pool.score(RewardInput(r"\boxed{\frac{1}{4}}", Truth("", "0.25", {})))).reward == 1
        assert loaded.exists()


@pytest.fixture
def triton_cache(monkeypatch):
    """Gives the folder that an imported Triton uses in a run with these variables."""
    from triton import knobs

    def folder(**variables):
        for name in ("TRITON_HOME", "TRITON_CACHE_DIR"):
            monkeypatch.setenv(name, "")  # so that it is restored
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        choose_triton_cache()
        return Path(knobs.cache.dir)

    return folder


def test_triton_caches_in_the_runs_home_unless_a_variable_says_otherwise(triton_cache, tmp_path):
    assert triton_cache(HOME=tmp_path) == tmp_path / ".triton/cache"
    assert triton_cache(TRITON_HOME=tmp_path / "a") == tmp_path / "a/.triton/cache"
    assert triton_cache(TRITON_CACHE_DIR=tmp_path / "b") == tmp_path / "b"


def test_triton_gets_a_temporary_cache_if_its_own_cannot_be_written(triton_cache, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "file").touch()
    folder = triton_cache(HOME=tmp_path / "file")
    assert folder.is_dir()
    assert folder.parent == tmp_path
