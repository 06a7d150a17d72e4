"""What a recipe may say of engines, pools and staleness, and which of those keys are idle."""

import pytest

from rlctl.config.load import recipe_file
from rlctl.config.placement import place
from rlctl.config.validate.notes import recipe_notes
from rlctl.system.resources import Slots
from tests.support.refusals import assert_names, refused

VLLM, SGLANG = "rollout.engine=vllm", "rollout.engine=sglang"
FOUR = "resources.devices_per_node=4 rollout.tensor_parallel=4"
DISTILL = "algorithm.type=distill reward=[] teacher=[{path='org/big',engine='vllm'}]"
STAGES = "resources.devices_per_node=4 rollout.pipeline_parallel=2"
AHEAD = "rollout.max_staleness_steps=1"


@pytest.fixture
def load(tmp_path):
    (path := tmp_path / "recipe.toml").write_text(
        "model.path = 'a/b'\ndata.train = 'x'\nreward = [{type='math'}]"
    )
    return lambda words: recipe_file.load(str(path), words.split())


@pytest.mark.parametrize(
    ("words", "place", "named"),
    [
        ("rollout.engine=vlm", "rollout.engine", "vllm"),
        (f"{VLLM} rollout.tensor_parallel=2", "rollout.tensor_parallel", "resources.devices_per_node"),
        (f"{VLLM} {FOUR} rollout.devices_per_node=6", "rollout.tensor_parallel", "rollout.devices_per_node"),
        (f"{VLLM} {FOUR} rollout.expert_parallel=2", "rollout.expert_parallel", "[1, 4]"),
        (f"{SGLANG} {FOUR} rollout.expert_parallel=3", "rollout.expert_parallel", "[1, 2, 4]"),
        (f"{VLLM} rollout.pipeline_parallel=2", "rollout.pipeline_parallel", "rollout.tensor_parallel"),
        ("rollout.expert_parallel=2", "rollout.expert_parallel", "resources.devices_per_node"),
        (f"{STAGES} rollout.devices_per_node=3", "rollout.pipeline_parallel", "rollout.devices_per_node"),
        (f"{STAGES} rollout.expert_parallel=4", "rollout.pipeline_parallel", 8),
        (f"{STAGES} rollout.speculation=eagle3", "rollout.speculation", "rollout.pipeline_parallel"),
        (
            f"{DISTILL} teacher.0.engine=native teacher.0.pipeline_parallel=2",
            "teacher.0.pipeline_parallel",
            "teacher.0.devices_per_node",
        ),
        (f"{VLLM} rollout.memory_share=1", "rollout.memory_share", 1),
        (f"{VLLM} rollout.speculation=eagle3", "rollout.draft_model", "eagle3"),
        (f"{VLLM} rollout.temperature=0.005", "rollout.temperature", 0.01),
        (f"{VLLM} rollout.speculation=ngram eval.min_p=0.1", "eval.min_p", "rollout.speculation"),
        (
            f"{SGLANG} rollout.speculation=eagle3 rollout.draft_model=a/c rollout.weight_transfer=storage",
            "rollout.weight_transfer",
            '"memory"',
        ),
        (f"{VLLM} rollout.engine_args.tensor-parallel-size=2", "-size", "rollout.tensor_parallel"),
        (f"{SGLANG} rollout.engine_args.mem_fraction_static=0.5", "_static", "rollout.memory_share"),
        (f"{VLLM} rollout.engine_args.no_trust_remote_code=true", "_code", "model.trust_remote_code"),
        (f"{SGLANG} rollout.engine_args.host=0.0.0.0", "engine_args.host", "rlctl"),
        (f"{VLLM} rollout.engine_args.logprobs_mode=raw_logits", "logprobs_mode", "rlctl"),
        (f"{AHEAD} algorithm.correction=mask", "rollout.max_staleness_steps", "rollout.devices_per_node"),
        (
            f"{AHEAD} rollout.devices_per_node=1 algorithm.correction=none",
            "algorithm.correction",
            "rollout.max_staleness_steps",
        ),
        (f"{DISTILL} algorithm.divergence=k3", "teacher.0.devices_per_node", '"native"'),
        (f"{DISTILL} teacher.0.devices_per_node=1", "algorithm.divergence", "top_k_kl"),
        (
            "algorithm.type=eval data.train=[] data.eval=x rollout.devices_per_node=1",
            "rollout.devices_per_node",
            "resources.devices_per_node",
        ),
    ],
)
def test_keys_that_cannot_work_together_are_refused(words, place, named, load):
    with refused(place, named) as caught:
        load(words)
    assert caught.value.place.endswith(place)


@pytest.mark.parametrize(
    ("words", "key", "named"),
    [
        ("rollout.memory_share=0.3", "rollout.memory_share", ["rollout.engine", "native"]),
        ("rollout.bucket_mib=1", "rollout.bucket_mib", []),
        (f"{VLLM} rollout.deterministic=true", "rollout.deterministic", ["rollout.engine", "sglang"]),
        (f"{VLLM} rollout.speculation=ngram rollout.draft_model=a/c", "rollout.draft_model", ["eagle3"]),
        (f"{SGLANG} rollout.draft_tokens=2", "rollout.draft_tokens", []),
    ],
)
def test_an_idle_value_gets_one_note(words, key, named, load):
    (note,) = recipe_notes(load(words))
    assert note.startswith(f"{key}:")
    assert_names(note, *named)


def test_an_interpreter_and_a_draft_model_are_found_beside_the_recipe(tmp_path):
    (tmp_path / "draft").mkdir()
    (python := tmp_path / "env" / "bin" / "python").parent.mkdir(parents=True)
    python.symlink_to("/bin/sh")  # as an environment's is: followed, it would be another one
    (path := tmp_path / "recipe.toml").write_text(
        "model.path = 'a/b'\ndata.train = 'x'\nreward = [{type='math'}]\n"
        "[rollout]\nengine = 'vllm'\npython = 'env/bin/python'\nspeculation = 'eagle3'\ndraft_model = 'draft'"
    )
    rollout = recipe_file.load(str(path)).rollout
    assert (rollout.python, rollout.draft_model) == (str(python), str(tmp_path / "draft"))


def test_a_run_takes_the_devices_of_all_its_pools(load):
    pools = "resources.devices_per_node=4 rollout.devices_per_node=2 teacher.0.devices_per_node=1"
    _, demand = place(load(f"{DISTILL} algorithm.divergence=k3 {VLLM} {pools}"), [Slots(16, 8)])
    assert (demand.each.gpus, demand.trainers_per_node) == (7, 4)
