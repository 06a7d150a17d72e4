"""Reward functions in TRL's signature."""

import json
import shutil
import statistics

import pytest
from transformers import AutoTokenizer

from rlctl.config.load import recipe_file
from rlctl.engine.jobs import grade
from tests.support import local, plays
from tests.support.agents import agent_recipe
from tests.support.pure_rewards import pure
from tests.support.recipes import write_recipe, write_rows
from tests.support.reference import distance
from tests.support.refusals import assert_names, refused

# It shows each completion the arguments of its call, and ranks the completions by their place in the call.
ECHO = pure("""
    import json

    def compute_score(prompts, completions, trainer_state, log_extra, log_metric, **rest):
        call = {"prompts": prompts, "completions": completions, "state": vars(trainer_state), **rest}
        for name, value in call.items():
            log_extra(name, [json.dumps(value)] * len(completions))
        log_metric("calls", 1)
        log_metric("calls", 2)
        return list(range(len(completions)))
""")
ABSTAINS = pure("""
    def compute_score(completions, scores, column, **kwargs):
        return scores[0][column]
""")
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def call_of(sample):
    return {name.removeprefix("python/"): json.loads(text) for name, text in sample.logged.items()}


def graded(folder, code, rows, *overrides, debug=False, **reward):
    path = write_recipe(folder, "org/model", code, reward=[{"type": "python", "path": "reward.py", **reward}])
    recipe = recipe_file.load(str(path), overrides, for_grading=True).model_dump(mode="json")
    return grade.run(recipe, str(write_rows(folder / "graded.jsonl", rows)), debug)


@pytest.fixture(scope="module")
def staged(model, tmp_path_factory):
    rows = [{"prompt": "Add", "Solution ": 4, "tags": ["a"]}, {"prompt": CHAT, "level": 0.5}]
    tables = {"data": {"shuffle": False, "eval": "rows.jsonl"}, "train": {"steps": 2, "updates_per_step": 2}}
    rollout = {"prompts_per_step": 2, "samples_per_prompt": 3}
    folder = tmp_path_factory.mktemp("echoed")
    return local.stage(write_recipe(folder, model, ECHO, rows, rollout=rollout, **tables))


@pytest.fixture(scope="module")
def echoed(staged):
    return local.attempt(local.copy_of(staged))


def test_a_call_has_one_whole_group_in_order_and_decoded_as_trl_does(echoed, model):
    decode = AutoTokenizer.from_pretrained(model).batch_decode
    samples = echoed.samples(1)
    assert [sample.reward for sample in samples] == [0, 1, 2, 0, 1, 2]
    ids = [sample.segments[1].tokens for sample in samples]
    texts = decode(ids, skip_special_tokens=True)
    as_text, as_chat = call_of(samples[0]), call_of(samples[3])
    assert (as_text["prompts"], as_chat["prompts"]) == (["Add"] * 3, [CHAT] * 3)
    assert as_text["completion_ids"] + as_chat["completion_ids"] == ids
    assert as_text["completions"] == texts[:3]
    assert as_chat["completions"] == [[{"role": "assistant", "content": text}] for text in texts[3:]]


def test_columns_keep_their_names_and_values_and_a_missing_column_is_none(echoed):
    own = ("prompts", "completions", "completion_ids", "state")
    first, second = (
        {name: values[0] for name, values in call_of(sample).items() if name not in own}
        for sample in echoed.samples(1)[::3]
    )
    assert first == {"Solution ": 4, "tags": ["a"], "level": None}
    assert second == {"Solution ": None, "tags": None, "level": 0.5}


def test_trainer_state_counts_the_optimizer_steps_that_are_done(echoed):
    batches = [
        echoed.samples(0, eval=True),
        echoed.samples(1),
        echoed.samples(2),
        echoed.samples(2, eval=True),
    ]
    states = [call_of(samples[0])["state"] for samples in batches]
    assert [(state["global_step"], state["epoch"]) for state in states] == [(0, 0), (0, 0), (2, 1), (4, 2)]
    assert {(state["max_steps"], state["num_train_epochs"]) for state in states} == {(4, 2)}


def test_a_resumed_run_makes_the_same_calls(staged, echoed):
    folder = local.copy_of(staged)
    assert local.attempt(folder, pause_after=1).state == "paused"
    resumed = local.attempt(folder)
    assert (resumed.samples(2), resumed.samples(2, eval=True)) == (
        echoed.samples(2),
        echoed.samples(2, eval=True),
    )
    assert distance(resumed.tensors(2), echoed.tensors(2)) == 0


def test_log_metric_gives_a_metric_with_the_mean(echoed):
    assert echoed.metrics[1]["reward/parts/python/calls"] == 1.5


def test_a_tokenizers_response_template_splits_off_the_reasoning(model, tmp_path, monkeypatch):
    plays.script(monkeypatch, lambda request: "<think>Hm.</think>Yes.")
    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(model, tmp_path / "model"))
    reasoning = {"open": "<think>", "close": "</think>", "content": "text"}
    fields = {"reasoning_content": reasoning, "content": {"close": tokenizer.eos_token, "content": "text"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    tokenizer.save_pretrained(tmp_path / "model")
    rollout = {"prompts_per_step": 1, "max_response_tokens": 30}
    result = local.run(write_recipe(tmp_path, tmp_path / "model", ECHO, [{"prompt": CHAT}], rollout=rollout))
    message = {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes."}
    assert call_of(result.samples(1)[0])["completions"][0] == [message]


def test_a_tool_episode_is_given_as_messages(model, tmp_path, monkeypatch):
    turns = ["<think>Hm.</think>Adding." + plays.call("add", a=1, b=2), "It is 3."]
    plays.script(monkeypatch, lambda request: turns[request.key.turn])
    plays.call_functions_in_process(monkeypatch)
    rollout = {"prompts_per_step": 1, "samples_per_prompt": 2}
    recipe = plays.tool_recipe(tmp_path, model, [plays.function("add")], reward_code=ECHO, rollout=rollout)
    sample = local.run(recipe).samples(1)[0]
    add = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    assert call_of(sample)["completions"][0] == [
        {"role": "assistant", "content": "Adding.", "reasoning_content": "Hm.", "tool_calls": [add]},
        {"role": "tool", "name": "add", "content": "3"},
        {"role": "assistant", "content": "It is 3."},
    ]
    assert call_of(sample)["prompts"][0][0]["role"] == "user"


def test_an_agents_last_conversation_is_split_into_its_prompt_and_its_turns(model, tmp_path, monkeypatch):
    agent = """
        import json, os, urllib.request

        def ask(*texts):
            messages = [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]
            request = urllib.request.Request(
                os.environ["OPENAI_BASE_URL"].rstrip("/") + "/chat/completions",
                json.dumps({"model": "m", "messages": messages}).encode(),
                {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
            )
            return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

        def run(row):
            ask("A long aside, in a conversation of its own, which comes first and is then left alone.")
            ask("1?", "One.", "2?", ask("1?", "One.", "2?"), "Sure?")
    """
    plays.script(monkeypatch, lambda request: "Yes.")
    reward = [{"type": "python", "path": "reward.py"}]
    tables = {"reward": reward, "train": {"steps": 1}, "data": {"max_prompt_tokens": 400}}
    recipe = agent_recipe(tmp_path, model, agent, reward_code=ECHO, **tables)
    call = call_of(local.run(recipe).samples(1)[0])
    assert [message["content"] for message in call["prompts"][0]] == ["1?", "One.", "2?"]
    assert [message["content"] for message in call["completions"][0]] == ["Yes.", "Sure?", "Yes."]


def abstaining_recipe(folder, model, **tables):
    """Each reward returns its list in the column `scores`."""
    rows = [{"prompt": "Go", "scores": [[1, None, None, 0], [float("nan"), 3, None, 0]]}]
    rewards = [
        {"type": "python", "path": "reward.py", "name": name, "weight": weight, "kwargs": {"column": column}}
        for column, (name, weight) in enumerate([("right", 1.0), ("style", 0.5)])
    ]
    return write_recipe(
        folder, model, ABSTAINS, rows, reward=rewards, rollout={"prompts_per_step": 1}, **tables
    )


def test_none_leaves_a_reward_out_and_never_raises_an_evaluation(model, tmp_path):
    tables = {"data": {"eval": "rows.jsonl"}, "eval": {"samples_per_prompt": 4, "temperature": 1.0}}
    result = local.run(abstaining_recipe(tmp_path, model, **tables))
    samples, metrics = result.samples(1), result.metrics[1]
    assert [sample.reward for sample in samples] == [1, 1.5, None, 0]
    assert [list(sample.rewards) for sample in samples] == [["right"], ["style"], [], ["right", "style"]]
    mean, std = statistics.mean([1, 1.5, 0]), statistics.stdev([1, 1.5, 0])
    expected = [(1 - mean) / std, (1.5 - mean) / std, 0, -mean / std]
    assert [sample.advantage for sample in samples] == pytest.approx(expected, rel=1e-3)
    assert (metrics["reward/parts/right"], metrics["reward/parts/style"]) == (0.5, 1.5)
    assert (metrics["reward/mean"], metrics["reward/unscored"], metrics["reward/errors"]) == (mean, 1, 0)
    assert (metrics["eval/reward"], metrics["eval/pass@1"]) == (2.5 / 4, 1 / 4)


def test_rejection_sampling_selects_only_what_the_deciding_reward_passed(model, tmp_path):
    algorithm = {"type": "rft", "rounds": 1, "keep_per_prompt": 4, "keep_truncated": True}
    samples = local.run(abstaining_recipe(tmp_path, model, algorithm=algorithm)).samples(1)
    assert [sample.selection for sample in samples] == ["selected", "wrong", "failed", "wrong"]


def test_a_run_to_which_no_reward_ever_applies_fails(model, tmp_path):
    code = pure("def compute_score(completions): return [None] * len(completions)")
    result = local.run(write_recipe(tmp_path, model, code), may_fail=True)
    assert result.state == "failed"
    assert_names(result.end.reason, "nothing was learned", "None")


CALLABLES = """
    import functools
    import numpy

    def scaled(completions, answer, factor, **kwargs):
        return numpy.array([len(text) * factor for text in completions], numpy.float32)

    partial = functools.partial(scaled, factor=2)

    class Judge:
        async def __call__(self, completions, answer):
            return ({"score": 2 * len(text), "feedback": "Fine."} for text in completions)

    judge = Judge()
"""


@pytest.mark.parametrize(("function", "debug"), [("partial", True), ("judge", False)])
def test_partials_async_objects_and_arrays_work(function, debug, tmp_path):
    rows = [{"prompt": "Go", "response": text, "answer": "1"} for text in ("a", "bcd")]
    scores = graded(tmp_path, CALLABLES, rows, function=function, debug=debug)
    assert [score["reward"] for score in scores] == [2, 6]


def test_grade_groups_consecutive_rows_of_a_prompt_and_reports_bad_results(tmp_path):
    code = """
        def compute_score(completions, result, **kwargs):
            return eval(result[0])
    """
    results = ["[len(completions)] * 2"] * 2 + ["[1, 2]", "1.0", "['1']", "[float('inf')]", "1 / 0", "[None]"]
    rows = [{"prompt": result, "response": "a", "result": result} for result in results]
    scores = graded(tmp_path, code, rows)
    assert [score["reward"] for score in scores] == [2, 2] + [None] * 6
    causes = ["2 rewards for 1", "not a list", "'1'", "inf", "ZeroDivisionError"]
    for score, cause in zip(scores[2:], causes, strict=False):
        assert_names(score["error"], cause)
    assert scores[-1]["error"] is None


def test_a_batch_that_hangs_gives_each_of_its_completions_an_error(tmp_path):
    code = "import signal\ndef compute_score(completions): signal.pause()"
    scores = graded(tmp_path, code, [{"prompt": "Go", "response": "a"}] * 2, timeout_seconds=0.01)
    assert [(score["reward"], score["timed_out"]) for score in scores] == [(None, True)] * 2


def test_check_refuses_a_function_that_names_a_column_that_no_row_has(model, tmp_path):
    recipe = write_recipe(tmp_path, model, "def compute_score(completions, solution, **kwargs): ...")
    with refused("reward.0", "solution", "question, answer", "a list for each column"):
        local.stage(recipe)


def test_a_decorator_can_supply_an_argument_that_no_row_has(tmp_path):
    code = """
        import functools

        def with_bonus(function):
            return functools.wraps(function)(lambda **kwargs: function(bonus=0.25, **kwargs))

        @with_bonus
        def compute_score(completions, bonus, **kwargs):
            return [bonus] * len(completions)
    """
    assert [score["reward"] for score in graded(tmp_path, code, [{"response": "a"}])] == [0.25]


def test_a_function_in_verls_signature_can_ask_for_the_prompt(tmp_path):
    code = """
        def compute_score(data_source, solution_str, ground_truth, extra_info, prompt):
            return {"score": 1, "feedback": repr(prompt)}
    """
    scores = graded(tmp_path, code, [{"prompt": prompt, "response": "a"} for prompt in ("Add", CHAT)])
    assert [score["feedback"] for score in scores] == [repr("Add"), repr(CHAT)]
