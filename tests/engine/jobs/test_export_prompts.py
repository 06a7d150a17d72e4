"""An export, and a run that starts from another, make prompts as the run did."""

import json
import shutil

import pytest
import transformers

from rlctl.config.load import recipe_file
from rlctl.config.placement import place
from rlctl.engine.jobs import export
from rlctl.engine.jobs.check import check
from rlctl.engine.models import files
from rlctl.run import code
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, SourceRun
from rlctl.system import resources
from tests.support import local
from tests.support.models import TEMPLATE
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names

ROWS = [{"prompt": "Why?", "response": "Because."}]
SFT = {"algorithm": {"type": "sft"}, "rollout": None, "reward": None, "train": {"batch_size": 1}}
QUESTION = [{"role": "user", "content": "Why?"}]
SYSTEM = 'It\'s "{{ 1 }}" %} \\n\n<b> 漢字 😀'


def train(folder, model, **data):
    return local.run(write_recipe(folder, model, rows=ROWS, data=data, **SFT))


def exported_tokenizer(result, target):
    export.run(str(result.folder.root), 1, str(target), None, {})
    return transformers.AutoTokenizer.from_pretrained(target)


def render(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def first_prompt_of_a_child(parent, folder, **data):
    path = write_recipe(folder, "run:parent", rows=ROWS, data=data, **SFT)
    recipe, demand = place(recipe_file.load(str(path), ()), [resources.Slots(cpus=1)])
    child = RunFolder(folder / "child")
    child.root.mkdir()
    code.unpack({}, recipe.model_dump(), child.code)
    return check(recipe, demand, child, [], source=SourceRun("parent", str(parent.folder.root), "")).prompt


@pytest.fixture
def with_processor(model, tmp_path):
    """A processor reads a template from these two files before it reads the tokenizer's."""
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "processor_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, "image_seq_length": 4})
    )
    return folder


def test_the_export_of_a_run_on_plain_text_has_no_chat_template(with_processor, tmp_path):
    result = train(tmp_path, with_processor, chat_template="none")
    assert exported_tokenizer(result, tmp_path / "out").chat_template is None
    assert not [
        path for path in (tmp_path / "out").iterdir() if b"add_generation_prompt" in path.read_bytes()
    ]
    assert_names((tmp_path / "out" / "README.md").read_text(), "plain text")


def test_the_tokenizer_and_the_processor_of_an_export_have_the_runs_own_template(with_processor, tmp_path):
    (tmp_path / "own.jinja").write_text(
        own := "{% for message in messages %}({{ message.content }}){% endfor %}"
    )
    result = train(tmp_path, with_processor, chat_template="own.jinja")
    assert exported_tokenizer(result, tmp_path / "out").chat_template == own
    settings, _ = transformers.ProcessorMixin.get_processor_dict(tmp_path / "out")
    assert settings == {"chat_template": own, "image_seq_length": 4}


def test_the_system_prompt_and_template_kwargs_are_the_defaults_of_an_export(model, tmp_path):
    result = train(tmp_path, model, system=SYSTEM, template_kwargs={"think": True})
    tokenizer = exported_tokenizer(result, tmp_path / "out")
    expected = f"<s>[system]{SYSTEM}[user]Why?[assistant]<think>"
    assert render(tokenizer, QUESTION) == expected
    chosen = render(tokenizer, [{"role": "system", "content": "Mine."}, *QUESTION], think=False)
    assert chosen == "<s>[system]Mine.[user]Why?[assistant]"


@pytest.mark.parametrize(
    ("parents", "own", "expected"),
    [
        ({"chat_template": "none"}, {}, "<s>Why?"),
        ({"system": "A."}, {}, "<s>[system]A.[user]Why?[assistant]"),
        ({"system": "A."}, {"system": "B."}, "<s>[system]B.[user]Why?[assistant]"),
    ],
)
def test_a_run_that_starts_from_another_makes_prompts_as_its_export_does(
    parents, own, expected, model, tmp_path
):
    parent = train(tmp_path / "parent", model, **parents)
    assert first_prompt_of_a_child(parent, tmp_path / "child", **own).strip() == expected


def test_a_template_that_only_the_processor_has_is_used(with_processor, tmp_path):
    (with_processor / "chat_template.jinja").unlink()
    folder = local.stage(write_recipe(tmp_path, with_processor, rows=ROWS, **SFT))
    assert Plan.read(folder.plan).prompt == "<s>[user]Why?[assistant]"


def test_mistral_common_does_not_replace_the_tokenizer_and_its_template(model_of, tmp_path, monkeypatch):
    """transformers prefers that package wherever it is installed and the model has a tekken.json."""
    from transformers.models.auto import tokenization_auto

    folder = shutil.copytree(model_of("sliding_mistral"), tmp_path / "model")
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )
    assert files.load_tokenizer(folder).chat_template == TEMPLATE
