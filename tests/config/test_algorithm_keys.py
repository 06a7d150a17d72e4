"""What each algorithm needs of a recipe, what it refuses, and the shipped recipes."""

import pytest

from rlctl.config.load import recipe_file
from rlctl.config.placement import place
from rlctl.config.recipe import Recipe
from rlctl.config.validate.notes import recipe_notes
from rlctl.system.paths import SHIPPED
from rlctl.system.resources import Slots
from tests.support.refusals import assert_names, refused

TEACHER = "teacher=[{path='org/big'}]"


@pytest.fixture
def load(tmp_path):
    (path := tmp_path / "recipe.toml").write_text(
        "model.path = 'a/b'\ndata.train = 'x'\nreward = [{type='math'}]"
    )
    return lambda kind, words: recipe_file.load(str(path), [f"algorithm.type={kind}", *words.split()])


@pytest.mark.parametrize(
    ("kind", "words", "place", "named"),
    [
        ("grpo", "reward=[]", "reward", ["[[reward]]"]),
        ("grpo", "data.train=[]", "data.train", ["[data]"]),
        ("grpo", TEACHER, "teacher", ["grpo", "algorithm.type"]),
        ("grpo", "algorithm.rounds=2", "algorithm.rounds", ["rft"]),
        ("grpo", "train.batch_size=2", "train.batch_size", ["grpo", "rollout.prompts_per_step"]),
        ("sft", "algorithm.beta=0.1", "algorithm.beta", ["dpo", "rft"]),
        ("sft", "rollout.prompts_per_step=2", "rollout.prompts_per_step", ["sft", "train.batch_size"]),
        ("dpo", "algorithm.beta=0", "algorithm.beta", [0]),
        ("eval", "", "data.eval", ["[data]"]),
        ("eval", "data.train=[] data.eval=x train.lr=1", "train.lr", ["eval"]),
        ("distill", "", "teacher", ["[[teacher]]", "path"]),
        ("distill", "teacher.path=a/c", "--set teacher", ["[[teacher]]", "list"]),
        ("distill", "algorithm.teacher=a/c", "algorithm.teacher", ["[[teacher]]"]),
        ("distill", "teacher=[{paht='a'}]", "teacher.0.paht", ["teacher.0.path"]),
        ("distill", "teacher=[{path='a',key='k'},{path='b'}]", "teacher.1.key", ["'data_source'"]),
        ("distill", "teacher=[{path='a',key='k'},{path='b',key=['k']}]", "teacher", ["'data_source'"]),
        (
            "distill",
            f"{TEACHER} algorithm.divergence=k1 algorithm.policy_gradient=false",
            "algorithm.policy_gradient",
            ["k1", "true"],
        ),
        (
            "distill",
            f"{TEACHER} algorithm.task_rewards=true rollout.samples_per_prompt=1",
            "rollout.samples_per_prompt",
            ["advantage", "algorithm.estimator"],
        ),
        ("distill", f"{TEACHER} algorithm.policy_gradient=true", "policy_gradient", ["reverse_kl", "false"]),
        ("distill", f"{TEACHER} algorithm.task_rewards=true reward=[]", "reward", ["[[reward]]"]),
        ("distill", f"{TEACHER} algorithm.distill_coef=0", "algorithm.distill_coef", [0]),
        ("sdpo", "rollout.samples_per_prompt=1", "rollout.samples_per_prompt", ["feedback"]),
        ("sdpo", "algorithm.solution_template={prompt}", "algorithm.solution_template", ["{solution}"]),
        ("ppo", "algorithm.critic_warmup_steps=5 train.steps=5", "algorithm.critic_warmup_steps", []),
        ("rft", "train.epochs=2", "train.epochs", ["algorithm.epochs_per_round"]),
        ("rft", "algorithm.process_threshold=high", "algorithm.process_threshold", ["list", "'high'"]),
        ("rft", "algorithm.process_reward=steps", "algorithm.process_reward", ["math"]),
        ("rft", "algorithm.continue_from=best", "algorithm.continue_from", ["data.eval"]),
        ("rft", "algorithm.method=dpo rollout.samples_per_prompt=1", "rollout.samples_per_prompt", ["dpo"]),
        ("rft", "algorithm.method=dpo algorithm.process_reward=math", "reward", ["dpo"]),
    ],
)
def test_a_key_that_is_foreign_or_could_not_learn_is_refused(kind, words, place, named, load):
    with refused(place, *named) as caught:
        load(kind, words)
    assert caught.value.place.endswith(place)


@pytest.mark.parametrize(
    ("kind", "words", "key", "named"),
    [
        ("sft", "", "reward", ["data.eval"]),
        ("sft", "reward=[] rollout.temperature=0.5", "rollout.temperature", []),
        ("distill", TEACHER, "reward", ["algorithm.task_rewards"]),
        ("distill", f"{TEACHER} reward=[] algorithm.top_k=5", "algorithm.top_k", ["algorithm.divergence"]),
        ("rft", "algorithm.process_threshold=0.5", "algorithm.process_threshold", []),
    ],
)
def test_an_idle_value_gets_one_note(kind, words, key, named, load):
    (note,) = recipe_notes(load(kind, words))
    assert note.startswith(f"{key}:")
    assert_names(note, *named)


def test_a_teachers_own_devices_are_part_of_what_a_run_takes(load):
    recipe = load("distill", "teacher=[{path='a',devices_per_node=2}] resources.devices_per_node=4")
    _, demand = place(recipe, [Slots(16, 8)])
    assert (demand.each, demand.trainers_per_node, demand.devices) == (Slots(6, 6), 4, 6)


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.toml")))
def test_a_shipped_recipe_is_valid_and_is_the_same_once_stored(name):
    recipe = recipe_file.load(name)
    assert recipe.name == name
    assert Recipe.model_validate(stored := recipe.model_dump(mode="json")).model_dump(mode="json") == stored
    assert name == "gsm8k-grpo" or recipe_notes(recipe) == []
