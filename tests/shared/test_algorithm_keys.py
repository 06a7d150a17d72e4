"""What each algorithm needs of a recipe, what it refuses, and the shipped recipes."""

import pytest

from rlctl import recipe_file
from rlctl.errors import BadInput
from rlctl.paths import SHIPPED
from rlctl.recipe import Recipe
from rlctl.recipe_notes import idle_values
from rlctl.resources import Slots, place

TEACHER = "teacher=[{path='org/big'}]"


@pytest.fixture
def load(tmp_path):
    (path := tmp_path / "recipe.toml").write_text(
        "model.path = 'a/b'\ndata.train = 'x'\nreward = [{type='math'}]"
    )
    return lambda kind, words: recipe_file.load(str(path), [f"algorithm.type={kind}", *words.split()])


@pytest.mark.parametrize(
    ("kind", "words", "place", "saying"),
    [
        ("grpo", "reward=[]", "reward", "Add a [[reward]]"),
        ("grpo", "data.train=[]", "data.train", "required"),
        ("grpo", TEACHER, "teacher", "takes no teacher"),
        ("grpo", "algorithm.rounds=2", "algorithm.rounds", "It belongs to rft"),
        ("grpo", "train.batch_size=2", "train.batch_size", "Use rollout.prompts_per_step"),
        ("sft", "algorithm.beta=0.1", "algorithm.beta", "It belongs to dpo, rft"),
        ("sft", "rollout.prompts_per_step=2", "rollout.prompts_per_step", "Use train.batch_size"),
        ("dpo", "algorithm.beta=0", "algorithm.beta", "greater than 0"),
        ("eval", "", "data.eval", "required"),
        ("eval", "data.train=[] data.eval=x train.lr=1", "train.lr", "does not read"),
        ("distill", "", "teacher", "[[teacher]]"),
        ("distill", "teacher.path=a/c", "teacher", "two brackets"),
        ("distill", "algorithm.teacher=a/c", "algorithm.teacher", "[[teacher]]"),
        ("distill", "teacher=[{paht='a'}]", "teacher.0.paht", "Did you mean teacher.0.path?"),
        ("distill", "teacher=[{path='a',key='k'},{path='b'}]", "teacher.1.key", "no row would reach it"),
        ("distill", "teacher=[{path='a',key='k'},{path='b',key=['k']}]", "teacher", "given twice"),
        (
            "distill",
            f"{TEACHER} algorithm.divergence=k1 algorithm.policy_gradient=false",
            "policy_gradient",
            "ignores",
        ),
        (
            "distill",
            f"{TEACHER} algorithm.task_rewards=true rollout.samples_per_prompt=1",
            "per_prompt",
            "be 0",
        ),
        ("distill", f"{TEACHER} algorithm.policy_gradient=true", "policy_gradient", "only noise"),
        ("distill", f"{TEACHER} algorithm.task_rewards=true reward=[]", "reward", "required"),
        ("distill", f"{TEACHER} algorithm.distill_coef=0", "algorithm.distill_coef", "greater than 0"),
        ("sdpo", "rollout.samples_per_prompt=1", "rollout.samples_per_prompt", "nothing to see"),
        ("sdpo", "algorithm.solution_template={prompt}", "algorithm.solution_template", "never see"),
        ("ppo", "algorithm.critic_warmup_steps=5 train.steps=5", "critic_warmup_steps", "never be trained"),
        ("rft", "train.epochs=2", "train.epochs", "algorithm.epochs_per_round"),
        ("rft", "algorithm.process_threshold=high", "algorithm.process_threshold", "valid list"),
        ("rft", "algorithm.process_reward=steps", "algorithm.process_reward", "Name one of: math"),
        ("rft", "algorithm.continue_from=best", "algorithm.continue_from", "data.eval"),
        ("rft", "algorithm.method=dpo rollout.samples_per_prompt=1", "per_prompt", "no pair"),
        ("rft", "algorithm.method=dpo algorithm.process_reward=math", "reward", "none to reject"),
    ],
)
def test_a_key_that_is_foreign_or_could_not_learn_is_refused(kind, words, place, saying, load):
    with pytest.raises(BadInput) as caught:
        load(kind, words)
    assert caught.value.place.endswith(place) and saying in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "words", "saying"),
    [
        ("sft", "", "reward: no effect"),
        ("sft", "reward=[] rollout.temperature=0.5", "rollout.temperature: no effect"),
        ("distill", TEACHER, "reward: it is only measured"),
        ("distill", f"{TEACHER} reward=[] algorithm.top_k=5", "algorithm.top_k: no effect"),
        ("rft", "algorithm.process_threshold=0.5", "no process reward"),
    ],
)
def test_an_idle_value_gets_one_note(kind, words, saying, load):
    (note,) = idle_values(load(kind, words))
    assert saying in note


def test_a_teachers_own_devices_are_part_of_what_a_run_takes(load):
    recipe = load("distill", "teacher=[{path='a',devices_per_node=2}] resources.devices_per_node=4")
    _, demand = place(recipe, [Slots(16, 8)])
    assert (demand.each, demand.trainers_per_node, demand.devices) == (Slots(6, 6), 4, 6)


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.toml")))
def test_a_shipped_recipe_is_valid_and_is_the_same_once_stored(name):
    recipe = recipe_file.load(name)
    assert recipe.name == name
    assert Recipe.model_validate(stored := recipe.model_dump(mode="json")).model_dump(mode="json") == stored
    assert name == "gsm8k-grpo" or idle_values(recipe) == []
