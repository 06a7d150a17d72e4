"""Reading recipes, and what is said about bad ones."""

import pytest

from rlctl.config.load import recipe_file
from rlctl.config.placement import place
from rlctl.config.validate.notes import recipe_notes
from rlctl.system.resources import Demand, Slots
from tests.support.refusals import assert_names, refused

SMALLEST = '[model]\npath = "org/model"\n[data]\ntrain = "rows.jsonl"\n[[reward]]\ntype = "math"\n'


@pytest.fixture
def load(tmp_path):
    def load(*overrides, more="", text=SMALLEST):
        (tmp_path / "my recipe.toml").write_text(text + more)
        return recipe_file.load(str(tmp_path / "my recipe.toml"), overrides)

    return load


@pytest.mark.parametrize(
    ("more", "place", "named"),
    [
        ("[rollout]\nlr = 1e-5", "rollout.lr", ["train.lr"]),
        ("[train]\nlrr = 1e-5", "train.lrr", ["train.lr"]),
        ("[train]\nlearning_rate = 1e-5", "train.learning_rate", ["train.lr"]),
        ("[lora]\nr = 8", "lora.r", ["lora.rank"]),
        ("[algorithm]\nbeta = 0.04", "algorithm.beta", ["algorithm.kl_coef"]),
        ("[train]\nstep = 3", "train.step", ["train.steps"]),
        ("[trian]\nlr = 1e-5", "trian", ["train"]),
        ("[train]\nseed = 3", "train.seed", ["seed", "top"]),
        ("[train]\nlr = '1e-5'", "train.lr", ["number", "'1e-5'"]),
        ("[train]\nlr = nan", "train.lr", ["finite", "nan"]),
        ("[train]\nsteps = 0", "train.steps", [1, 0]),
        ("[train]\nsteps = true", "train.steps", ["integer", "True"]),
        ("[train]\nmicro_batch_tokens = 'lots'", "train.micro_batch_tokens", ["'auto'", "integer", "'lots'"]),
        ("[train]\nsteps = 2\nepochs = 1", "train.epochs", ["train.steps"]),
        ("[train]\nupdates_per_step = 257", "train.updates_per_step", [256]),
        ("[rollout]\ntop_p = 95", "rollout.top_p", [1, 95]),
        ("[rollout]\ntop_k = 1", "rollout.top_k", ["gradient", "eval.temperature"]),
        ("[rollout]\nstop = ['']", "rollout.stop", [1]),
        ("[rollout]\ntemperature = 0", "rollout.temperature", [0.001, 0]),
        ("[rollout]\nsamples_per_prompt = 1", "rollout.samples_per_prompt", ["reinforce++"]),
        ("[rollout]\nprompts_per_step = 1000000", "rollout.prompts_per_step", [8_000_000, 2**20]),
        ("[algorithm]\ntype = 'kto'", "algorithm.type", ["'kto'", "grpo, ppo"]),
        ("[algorithm]\ncorrection = 'mask'\ncorrection_low = 1.5", "algorithm.correction_low", [1]),
        ("[[reward]]\ntype = 'maths'", "reward.1.type", ["'maths'", "math, exact"]),
        ("[[reward]]\ntype = 'regex'", "reward.1.pattern", ["pattern ="]),
        ("[[reward]]\ntype = 'exact'\nwieght = 2", "reward.1.wieght", ["reward.1.weight"]),
        ("[[reward]]\ntype = 'math'", "reward", ["name ="]),
        ("[train\n", "my recipe.toml", ["line 7"]),
        ("#" * 2**20, "my recipe.toml", ["1 MiB"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_recipe_is_refused_with_place_cause_and_fix(more, place, named, load):
    with refused(place) as caught:
        load(more=more)
    assert caught.value.place.endswith(place)
    assert caught.value.fix
    assert_names(f"{caught.value.cause}\n{caught.value.fix}", *named)


@pytest.mark.parametrize(
    ("text", "key", "named"),
    [
        ("", "model", ["[model]", "path"]),
        (SMALLEST.replace("[[reward]]", "[reward]"), "reward", ["[[reward]]", "list"]),
        (SMALLEST.replace("path", "paht"), "model.paht", ["model.path"]),
        (SMALLEST.replace("[model]\npath", "model"), "model", ["[model]", "'org/model'"]),
    ],
)
def test_a_missing_or_misshapen_table_is_refused(text, key, named, load):
    with refused(f"my recipe.toml: {key}", *named):
        load(text=text)


@pytest.mark.parametrize(
    "override",
    [
        "train.lr",
        "=1",
        "train..lr=1",
        "reward.5.weight=1",
        "model.path.x=1",
        "name=a@b",
        "data.template_kwargs.x=None",
        "data.chat_template=None",
        "data.system=null",
    ],
)
def test_a_bad_override_is_refused(override, load):
    with refused(f"--set {override.partition('=')[0]}"):
        load(override)


def test_overrides_are_typed_by_their_key(load):
    recipe = load(
        *("train.lr=2e-5", "train.betas=[0.5, 0.6]", "train.epochs=2", "reward.0.weight=2", "name=007"),
        *(
            "data.system=Put it in \\boxed{}.",
            "data.template_kwargs.enable_thinking=False",
            "env.set.LEVEL=1",
        ),
        more="[train]\nsteps = 5",
    )
    assert (recipe.train.lr, recipe.train.betas, recipe.train.epochs, recipe.train.steps) == (
        2e-5,
        [0.5, 0.6],
        2,
        None,
    )
    assert (recipe.reward[0].weight, recipe.name, recipe.data.system) == (2, "007", "Put it in \\boxed{}.")
    assert (recipe.data.template_kwargs, recipe.env.set) == ({"enable_thinking": False}, {"LEVEL": "1"})


def test_paths_start_at_the_recipe_and_those_of_overrides_at_the_current_folder(load, tmp_path, monkeypatch):
    (tmp_path / "here" / "local").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    recipe = load("data.eval=held.jsonl")
    assert (recipe.data.train, recipe.data.eval) == (
        [str(tmp_path / "rows.jsonl")],
        [str(tmp_path / "here/held.jsonl")],
    )
    assert (recipe.name, recipe.model.path) == ("my-recipe", "org/model")
    assert load("model.path=local").model.path == str(tmp_path / "here/local")
    # A hub name in the file stays one, whatever folders the shell happens to stand among.
    assert load(text=SMALLEST.replace("org/model", "local")).model.path == "local"


def test_variants_bring_their_own_defaults(load):
    gspo = load("algorithm.loss=gspo", "algorithm.clip_low=0.1").algorithm
    assert (gspo.clip_low, gspo.clip_high, gspo.aggregation) == (0.1, 4e-4, "sequence_mean")
    assert load("algorithm.estimator=dr_grpo").algorithm.aggregation == "constant"


def test_a_value_with_no_effect_gets_a_note(load):
    assert recipe_notes(load()) == []
    notes = recipe_notes(load("train.min_lr=1e-7", "eval.every_steps=3", "algorithm.clip_high=0.3"))
    assert [note.split(":")[0] for note in notes] == [
        "algorithm.clip_high",
        "train.min_lr",
        "eval.every_steps",
    ]


def test_a_kl_term_that_cannot_pull_gets_a_note(load):
    (note,) = recipe_notes(load("algorithm.kl_coef=0.1", "algorithm.kl_estimator=k1"))
    assert_names(note, "algorithm.kl_estimator", "k1", "k3")


def test_auto_values_follow_the_machine(load):
    recipe, demand = place(load("resources.devices_per_node=2"), [Slots(cpus=16, gpus=8), Slots(cpus=4)])
    assert (recipe.model.dtype, demand) == ("bfloat16", Demand(Slots(cpus=2, gpus=2), 1, 2))
    recipe, demand = place(load(), [Slots(cpus=4), Slots(cpus=0), Slots(cpus=8)])
    assert (recipe.model.dtype, demand) == ("float32", Demand(Slots(cpus=4)))


@pytest.mark.parametrize(
    ("nodes", "cores"),
    [
        ([Slots(cpus=64, gpus=8)], 2 * 4),
        ([Slots(cpus=224, gpus=8)], 2 * 8),
        ([Slots(cpus=4, gpus=8)], 2 * 1),
        ([Slots(cpus=64, gpus=8), Slots(cpus=24, gpus=4), Slots(cpus=2, gpus=1), Slots(cpus=4)], 2 * 3),
    ],
)
def test_each_gpu_gets_half_its_share_of_the_cores_on_any_node_that_fits_the_run(nodes, cores, load):
    recipe, demand = place(load("resources.devices_per_node=2"), nodes)
    assert recipe.resources.cpus == demand.each.cpus == cores


def test_the_shipped_recipes_load():
    assert recipe_file.load("quickstart").data.eval == ["builtin:reading-eval"]
    recipe = recipe_file.load("gsm8k-grpo")
    assert (recipe.algorithm.clip_high, recipe.train.betas, recipe.train.weight_decay) == (
        0.28,
        [0.9, 0.98],
        0.1,
    )
