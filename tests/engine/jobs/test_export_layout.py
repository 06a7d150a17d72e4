"""An export loads wherever its starting model did, with all that the run did not train."""

import functools
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from rlctl.config.schema.model import Model
from rlctl.engine.jobs import export
from rlctl.engine.models import files
from tests.support import local
from tests.support.models import load_plain
from tests.support.multimodal import MULTIMODAL, PROCESSOR_FILES, make_multimodal
from tests.support.published import serve_as_hub
from tests.support.recipes import write_recipe

TOKENS = torch.arange(2, 20)[None]


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    return functools.cache(lambda name: make_multimodal(tmp_path_factory.mktemp(name), name))


def train(folder, model, **tables):
    rows = [{"prompt": f"{number}", "response": f"is {number}"} for number in range(4)]
    sft = {"algorithm": {"type": "sft"}, "rollout": None, "reward": None}
    return local.run(
        write_recipe(folder, model, rows=rows, train={"lr": 3e-2, "batch_size": 4}, **sft, **tables)
    )


def exported(result, target, dtype=None, **options):
    export.run(str(result.folder.root), 1, str(target), dtype, {}, **options)
    return target


def stored_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def load_whole(folder, original):
    """With the class that the original's configuration names."""
    (architecture,) = json.loads((original / "config.json").read_text())["architectures"]
    # With another configuration, the class would build a model of its default size, in tens of GB.
    assert json.loads((folder / "config.json").read_text())["architectures"] == [architecture]
    model, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_an_export_has_the_originals_config_tensors_and_processor_files(model_type, multimodal, tmp_path):
    original = multimodal(model_type)
    result = train(tmp_path, original)
    folder = exported(result, tmp_path / "out")
    for name in ("config.json", *PROCESSOR_FILES):
        assert json.loads((folder / name).read_text()) == json.loads((original / name).read_text())
    before, after = stored_tensors(original), stored_tensors(folder)
    assert after.keys() == before.keys()
    untrained = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert len(untrained) > 10 and all(torch.equal(after[name], before[name]) for name in untrained)

    trained = load_plain(original)
    assert not trained.load_state_dict(result.tensors(1), strict=False).unexpected_keys
    assert (logits(trained) - logits(load_plain(original))).abs().max() > 0.1
    for loaded in (load_whole(folder, original), load_plain(folder)):
        torch.testing.assert_close(logits(loaded), logits(trained), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [*((name, []) for name in MULTIMODAL), ("qwen3_5", ["model.layers.0.mlp.up_proj", "q_proj"])],
)
def test_an_adapter_loads_onto_the_original_and_equals_the_merged_export(
    model_type, targets, multimodal, tmp_path
):
    original = multimodal(model_type)
    result = train(tmp_path, original, lora={"rank": 4, "targets": targets})
    merged = logits(load_whole(exported(result, tmp_path / "merged"), original))
    assert (merged - logits(load_plain(original))).abs().max() > 0.1
    adapter = exported(result, tmp_path / "adapter", adapter=True)
    assert all((adapter / name).exists() for name in PROCESSOR_FILES)
    for base in (load_whole(original, original), load_plain(original)):
        adapted = peft.PeftModel.from_pretrained(base, adapter).eval()
        torch.testing.assert_close(logits(adapted), merged, atol=1e-3, rtol=0)


def test_a_dtype_reaches_every_tensor_and_every_part_of_the_config(multimodal, tmp_path):
    original = multimodal("qwen3_5")
    folder = exported(train(tmp_path, original), tmp_path / "out", "bfloat16")
    assert {tensor.dtype for tensor in stored_tensors(folder).values()} == {torch.bfloat16}
    assert "float32" not in (folder / "config.json").read_text()
    assert load_whole(folder, original).dtype == torch.bfloat16


@pytest.fixture
def hub_model(multimodal, tmp_path, monkeypatch):
    """The files of `org/model`."""
    original = shutil.copytree(multimodal("qwen3_5"), tmp_path / "hub")
    serve_as_hub(original, tmp_path / ("0" * 40), monkeypatch)
    return original


def test_the_export_of_a_hub_model_has_every_file_that_its_index_names(hub_model, tmp_path):
    folder = exported(train(tmp_path, "org/model"), tmp_path / "out")
    assert stored_tensors(folder).keys() == stored_tensors(hub_model).keys()
    assert all((folder / name).exists() for name in PROCESSOR_FILES)
    assert not any(path.is_symlink() for path in folder.iterdir())


def test_a_hub_models_template_for_tools_is_downloaded(hub_model):
    (hub_model / "additional_chat_templates").mkdir()
    (hub_model / "additional_chat_templates" / "tool_use.jinja").write_text("with tools")
    folder, _ = files.locate(Model(path="org/model"))
    assert files.load_tokenizer(folder).get_chat_template(tools=[{}]) == "with tools"
