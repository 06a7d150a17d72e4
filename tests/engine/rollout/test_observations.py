"""What the model is shown of the values that environments and tools return."""

import json
import textwrap

import pytest

from rlctl.config.schema.tool import VerlTools
from rlctl.engine.algorithms.reward_errors import TooManyRewardErrors
from rlctl.engine.rollout.tools.observations import NotText, as_text
from rlctl.engine.rollout.tools.verl import VerlAdapter
from tests.support import local
from tests.support.dialogues import Family, chatml, evaluate, evaluation_recipe, make_family_model
from tests.support.plays import call
from tests.support.refusals import assert_names, refused

CODE = """
    import numpy as np

    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    def said(role, content):
        return {"role": role, "content": content}

    PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

    class Environment:
        def reset(self, ground_truth, extra_info, seed):
            self.steps = iter(STEPS[extra_info["case"]])
            return RESETS[extra_info["case"]]

        def step(self, action):
            return next(self.steps)

    def fetch(case: int):
        return RESULTS[case]
"""
ENVIRONMENT = {"type": "environment", "path": "own.py"}
FETCH = {"type": "python", "path": "own.py", "function": "fetch"}
OVER = "[(None, 0.0, True, False, {})]"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed")
    return folder, make_family_model(folder, Family(chatml()))


@pytest.fixture
def recipe_of(model, tmp_path):
    """The lists are Python expressions, with one entry for each row."""

    def write(tool, resets=(), steps=(), results=(), **tables):
        (tmp_path / "model").symlink_to(model[0])
        lists = {"RESETS": resets, "STEPS": steps, "RESULTS": results}
        values = "".join(f"{name} = [{', '.join(entries)}]\n" for name, entries in lists.items())
        (tmp_path / "own.py").write_text(textwrap.dedent(CODE) + values)
        cases = range(len(resets or results))
        rows = [{"question": "Go.", "answer": "12", "extra_info": {"case": case}} for case in cases]
        return evaluation_recipe(tmp_path, [tool], rows=rows, **tables)

    return write


def test_what_reset_returns_reaches_the_prompt_as_messages(recipe_of, model, monkeypatch):
    look = "<s>user:Go.\n\nLook.</s>"
    prompts = {
        "[said('user', 'Look.')]": look,
        "said('user', parts('Look.'))": look,
        "('Look.', {'secret': 7})": look,
        "([said('user', 'Look.')], {})": look,
        "[said('user', 'Go.')]": "<s>user:Go.</s>",
        "(said('system', 'Rules.'), said('user', 'Look.'))": f"<s>system:Rules.</s>{look}",
        "[said('user', 'Look.'), said('assistant', 'Up'), said('user', 'A</s>')]": (
            f"{look}<s>assistant:Up</s><s>user:A< /s></s>"
        ),
        "({'board': np.eye(2, dtype=int)}, {})": '<s>user:Go.\n\n{"board": [[1, 0], [0, 1]]}</s>',
    }
    count = len(prompts)
    recipe = recipe_of(ENVIRONMENT, [*prompts], ["[('', True)]"] * count)
    with (recipe.parent / "own.py").open("a") as file:
        file.write("Environment.reward = lambda self: 0\n")
    samples = evaluate(recipe, monkeypatch, model[1], *[["12</s>"]] * count)
    assert [sample.prompt for sample in samples] == [f"{prompt}<s>assistant:" for prompt in prompts.values()]


def test_step_may_return_gymnasiums_tuple_and_its_rewards_are_summed(recipe_of, model, monkeypatch):
    steps = [
        "[([said('user', 'Left.')], 0.25, False, False, {'secret': 7}), (PICTURE, 1, False, True, {})]",
        "[(parts('Far', 'left.'), 2, np.False_, {}), ('', 3, True, {})]",
    ]
    recipe = recipe_of(ENVIRONMENT, ["None"] * 2, steps, reward=[{"type": "environment"}])
    samples = evaluate(recipe, monkeypatch, model[1], *[["a</s>", "b</s>"]] * 2)
    assert [([seen.texts for seen in sample.observations], sample.reward) for sample in samples] == [
        ([["Left."]], 1.25),
        ([["Far\nleft."]], 5),
    ]


@pytest.mark.parametrize(
    ("reset", "step", "values"),
    [
        ("[said('user', [PICTURE])]", OVER, ["reset", "image_url"]),
        ("(np.zeros((4, 4, 3), np.uint8), {})", OVER, ["reset", "image"]),
        ("[said('assistant', 'Hi.')]", OVER, ["reset", "assistant"]),
        ("None", "[('Left.', 0.5)]", ["step", "('Left.', 0.5)"]),
        ("None", "[([said('system', 'New rules.')], 0, False, {})]", ["step", "'system'"]),
    ],
)
def test_an_observation_that_cannot_be_shown_is_refused_at_the_check(reset, step, values, recipe_of):
    with refused("tool.0") as refusal:
        local.stage(recipe_of(ENVIRONMENT, [reset], [step]))
    assert_names(refusal.value.cause, *values)


def test_a_tools_content_parts_are_text_and_its_data_is_json(recipe_of, model, monkeypatch):
    texts = {
        "parts('One.', 'Two.')": "One.\nTwo.",
        "said('tool', 'One.')": "One.",
        "{'content': parts('One.'), 'isError': False}": "One.",
        "[said('user', 'From a log.')]": '[{"role": "user", "content": "From a log."}]',
        "{'type': 'image', 'name': 'cat.png'}": '{"type": "image", "name": "cat.png"}',
    }
    episodes = [[f"{call('fetch', case=case)}</s>", "12</s>"] for case in range(len(texts))]
    samples = evaluate(recipe_of(FETCH, results=[*texts]), monkeypatch, model[1], *episodes)
    assert [sample.observations[0].texts[0] for sample in samples] == [*texts.values()]


def test_a_tools_image_is_an_error_of_the_episode_and_not_of_the_model(recipe_of, model, monkeypatch):
    recipe = recipe_of(FETCH, results=["[PICTURE]"])
    with refused("reward", "fetch", "image_url", kind=TooManyRewardErrors):
        evaluate(recipe, monkeypatch, model[1], [f"{call('fetch', case=0)}</s>", "12</s>"])


@pytest.mark.parametrize(
    "record",
    [
        [{"type": "video", "title": "Tides", "url": "https://example.com/1"}],
        {"type": "image", "source": "archive", "year": 1969},
        {"title": "Tides", "content": [{"type": "text", "text": "The moon."}]},
    ],
)
def test_a_record_that_only_resembles_content_parts_is_sent_whole_as_json(record):
    assert json.loads(as_text(record)) == record


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "data": "AAAA", "mime_type": "image/png", "annotations": None, "meta": None},
        {"type": "image", "source": {"type": "base64", "data": "AAAA"}, "cache_control": {}},
        {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"},
        {"type": "image", "image": "cat.png", "max_pixels": 1024},
        {"type": "image", "url": "https://example.com/cat.png"},
    ],
)
def test_each_apis_image_part_is_refused(part):
    with pytest.raises(NotText):
        as_text([part])


def test_a_verl_tools_image_is_refused(tmp_path):
    (tmp_path / "camera_tool.py").write_text(
        "class Camera:\n"
        "    def __init__(self, config, tool_schema):\n"
        "        pass\n"
        "    def create(self, **kwargs):\n"
        "        return '1'\n"
        "    def execute(self, instance_id, parameters, **kwargs):\n"
        "        return {'text': 'A cat.', 'image': parameters['images']}, 0.0, {}\n"
    )
    schema = {"type": "function", "function": {"name": "snap", "description": "", "parameters": {}}}
    listed = {"class_name": "camera_tool.Camera", "config": {}, "tool_schema": schema}
    (tmp_path / "tools.yaml").write_text(json.dumps({"tools": [listed]}))
    tools = VerlAdapter(VerlTools(type="verl", path=str(tmp_path / "tools.yaml")))
    assert tools.call("snap", {"images": []}, {}).text == "A cat."
    assert tools.call("snap", {"images": ["cat.png"]}, {}).unreadable
