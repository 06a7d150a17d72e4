"""Recipes that extend one another."""

import itertools

import pytest

from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.load import recipe_file
from rlctl.config.templates import starter_recipe
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names, refused

BASE = """\
name = "the-base"
seed = 7
model = { path = "org/model", revision = "v2", trust_remote_code = true, dtype = "float32" }
data = { train = ["a.jsonl", "b.jsonl"], weights = [1, 3], template_kwargs = { x = 1, y = 2 } }
algorithm = { estimator = "rloo", kl_coef = 0.5 }
rollout = { prompts_per_step = 3 }
reward = [{ type = "math", weight = 2.0 }, { type = "python", path = "reward.py" }]
train = { steps = 9, lr = 0.25 }
notify = { webhook = "http://127.0.0.1/hook" }
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, base=BASE):
        for name, content in {
            "common/base": base,
            "own/child": f'extends = "../common/base.toml"\n{text}',
        }.items():
            (path := tmp_path / f"{name}.toml").parent.mkdir(exist_ok=True)
            path.write_text(content)
        return recipe_file.load(str(path), overrides)

    return load


def test_tables_are_merged_lists_are_replaced_and_set_comes_last(load):
    text = 'train.lr = 0.5\ndata.template_kwargs.y = 3\nreward = [{ type = "exact" }]'
    recipe = load(text, "rollout.prompts_per_step=5")
    assert (recipe.seed, recipe.train.steps, recipe.train.lr, recipe.rollout.prompts_per_step) == (
        7,
        9,
        0.5,
        5,
    )
    assert recipe.data.template_kwargs == {"x": 1, "y": 3}
    assert [(reward.type, reward.weight) for reward in recipe.reward] == [("exact", 1.0)]


def test_paths_start_at_the_file_that_wrote_them(load, tmp_path):
    recipe = load('data.eval = "held.jsonl"')
    assert recipe.data.train == [str(tmp_path / "common/a.jsonl"), str(tmp_path / "common/b.jsonl")]
    assert recipe.reward[1].path == str(tmp_path / "common/reward.py")
    assert recipe.data.eval == [str(tmp_path / "own/held.jsonl")]


def test_a_shipped_recipe_is_extended_as_if_it_had_been_copied_there(load, tmp_path):
    recipe = load("seed = 3", base='extends = "gsm8k-grpo"\ntrain.lr = 0.5')
    assert (recipe.seed, recipe.train.lr, recipe.train.weight_decay) == (3, 0.5, 0.1)
    assert recipe.data.train == [str(tmp_path / "common/gsm8k/train.parquet")]


def test_a_name_is_not_inherited(load):
    assert (load("").name, load('name = "mine"').name) == ("child", "mine")


def test_of_two_keys_that_exclude_each_other_the_newer_wins(load):
    recipe = load('train.epochs = 2\nnotify.webhook_secret = "HOOK"')
    assert (recipe.train.steps, recipe.train.epochs, recipe.notify.webhook) == (None, 2, None)
    with refused("train.epochs", "train.steps"):
        load("train = { steps = 1, epochs = 2 }")


def test_a_warm_up_in_steps_and_a_warm_up_as_a_ratio_replace_each_other(model, tmp_path):
    for given, override, expected in (
        ({"warmup_steps": 3}, "train.warmup_ratio=0.5", (0, 0.5)),
        ({"warmup_ratio": 0.5}, "train.warmup_steps=3", (3, 0.0)),
    ):
        train = recipe_file.load(str(write_recipe(tmp_path, model, train=given)), [override]).train
        assert (train.warmup_steps, train.warmup_ratio) == expected


def test_another_model_inherits_neither_a_revision_nor_trust(load):
    other, same = load('model.path = "org/other"').model, load('model.path = "org/model"').model
    assert (other.revision, other.trust_remote_code, other.dtype) == (None, False, "float32")
    assert (same.revision, same.trust_remote_code) == ("v2", True)


def test_other_files_do_not_inherit_the_weights(load):
    assert load("data.shuffle = false").data.weights == [1, 3]
    assert load('data.train = ["c.jsonl", "d.jsonl"]').data.weights == []
    assert load('algorithm.type = "selfplay"').data.weights == []


def test_another_algorithm_inherits_only_the_keys_that_it_reads(load):
    ppo = load('algorithm.type = "ppo"')
    assert (ppo.algorithm.type, ppo.algorithm.kl_coef, ppo.rollout.prompts_per_step) == ("ppo", 0.5, 3)
    sft = load('algorithm.type = "sft"')
    assert (sft.algorithm.model_dump(), sft.rollout.prompts_per_step, sft.train.lr) == (
        {"type": "sft"},
        32,
        0.25,
    )
    with refused("child.toml: algorithm.estimator"):
        load('algorithm = { type = "ppo", estimator = "rloo" }')
    assert load("algorithm.gamma = 0.5", base=starter_recipe("ppo")).algorithm.gamma == 0.5


def test_any_algorithm_can_extend_any_other(load):
    for old, new in itertools.permutations(ALGORITHM_TYPES, 2):
        lists = "teacher = []\n" * (new != "distill")
        base = starter_recipe(old).replace(
            "steps = 30", "steps = 3"
        )  # the warm-up must be shorter than the run
        held_out = ["data.eval=[]"] * (new == "selfplay")  # or it needs a reward
        assert load(lists + starter_recipe(new), *held_out, base=base).algorithm.type == new


@pytest.mark.parametrize(
    ("old", "new", "text", "place", "named"),
    [
        ("lr =", "lrr =", "train.steps = 1", "base.toml: train.lrr", "train.lr"),
        ("", "", "train.lrr = 1.0", "child.toml: train.lrr", "train.lr"),
        ("steps = 9", "steps = 0", "train.lr = 1.0", "base.toml: train.steps", "child.toml"),
        ("", "", "train.steps = 0", "child.toml: train.steps", 0),
        (', path = "reward.py"', "", "", "base.toml: reward.1.path", "path ="),
        ("kl_coef", "kl_cof", 'algorithm.type = "ppo"', "base.toml: algorithm.kl_cof", "algorithm.kl_coef"),
        ("steps = 9", "min_lr = 0.2", "train.lr = 0.1", "base.toml: train.min_lr", 0.1),
        ("seed = 7", 'teacher = [{ path = "a/b" }]', "", "base.toml: teacher", "teacher = []"),
        ("seed = 7", 'guard = [{ metric = "loss" }]', "", "base.toml: guard 'loss'", "spike_factor"),
        ("seed = 7", "seed = = 7", "", "base.toml", "line 2"),
        ("seed = 7", 'extends = "nowhere.toml"', "", "base.toml: extends", "common/nowhere.toml"),
        ("seed = 7", 'extends = "quikstart"', "", "base.toml: extends", "quickstart"),
        ("seed = 7", 'extends = ["a.toml"]', "", "base.toml: extends", "['a.toml']"),
        ("seed = 7", 'extends = "../own/child.toml"', "", "base.toml: extends", "own/child.toml"),
        ("seed = 7", 'extends = "base.toml"', "", "base.toml: extends", "own/child.toml"),
        ("seed = 7", 'extend = "quickstart"', "", "base.toml: extend", "extends ="),
        ("", "", '[eval]\nextends = "quickstart"', "child.toml: eval.extends", "extends ="),
        ("", "", 'algorithm = "sft"', "child.toml: algorithm", "[algorithm]"),
    ],
)
def test_an_error_names_the_file_that_has_the_key(old, new, text, place, named, load):
    with refused(place) as caught:
        load(text, base=BASE.replace(old, new))
    assert caught.value.place.endswith(place)
    assert_names(f"{caught.value.cause}\n{caught.value.fix}", named)


@pytest.mark.parametrize(
    ("override", "place"),
    [
        ("train.steps=0", "--set train.steps"),
        ("rollout.prompts_per_step=1000000", "rollout.prompts_per_step"),
    ],
)
def test_a_bad_override_is_not_blamed_on_a_file(override, place, load):
    with refused(place) as caught:
        load("", override)
    assert caught.value.place == place


def test_a_chain_may_have_sixteen_files(tmp_path):
    (tmp_path / "1.toml").write_text(BASE)
    for number in range(2, 18):
        (tmp_path / f"{number}.toml").write_text(f'extends = "{number - 1}.toml"')
    assert recipe_file.load(str(tmp_path / "16.toml")).seed == 7
    with refused("2.toml: extends", 16):
        recipe_file.load(str(tmp_path / "17.toml"))


def test_a_run_stores_the_resolved_recipe(tmp_path, model):
    write_recipe(tmp_path / "common", model, seed=5)
    (child := tmp_path / "child.toml").write_text('extends = "common/recipe.toml"\ntrain.lr = 0.5')
    stored = Plan.read(local.stage(child).plan).recipe_table
    assert (stored["name"], stored["seed"], stored["train"]["lr"]) == ("child", 5, 0.5)
    assert "extends" not in stored
