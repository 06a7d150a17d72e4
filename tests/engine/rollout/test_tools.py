"""What the model gets back from each kind of tool. The sampler is scripted."""

import json
import textwrap

import psutil
import pytest

from rlctl.engine.chat.tool_calls import NOT_CLOSED, TOO_DEEP
from tests.support import local
from tests.support.models import BOS, EOS, TEMPLATE, make_model, make_tokenizer
from tests.support.plays import call, call_functions_in_process, environment, function, script, tool_recipe
from tests.support.refusals import assert_names, refused

CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
STRICT = "{% for m in messages if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endfor %}" + CHATML
SPY = """
    import json

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return {"score": len(solution_str), "feedback": json.dumps(extra_info)}
"""


@pytest.fixture
def play(model, tmp_path, monkeypatch):
    """Evaluates one episode for each list of turns. After its list, the model says `Done.`"""

    def run(tools, *episodes, model=model, **tables):
        script(monkeypatch, lambda one: [*episodes[one.key.prompt], *["Done."] * 99][one.key.turn])
        usual = {
            "rows": [{"question": "Go.", "answer": "Done.", "extra_info": EXTRA}] * len(episodes),
            "algorithm": {"type": "eval"},
            "data": {"train": None, "eval": "rows.jsonl"},
            "rollout": {"prompts_per_step": None, "samples_per_prompt": None, "max_response_tokens": 1000},
            "train": None,
        }
        result = local.run(tool_recipe(tmp_path, model, tools, **usual | tables))
        assert result.state == "succeeded", result.end
        return result.samples(0, eval=True), {
            k.removeprefix("eval/"): v for k, v in result.metrics[0].items()
        }

    return run


@pytest.fixture
def in_process(monkeypatch):
    """For tests in which it does not matter where a function runs."""
    call_functions_in_process(monkeypatch)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)


EXTRA = {"tools_kwargs": {"tally": {"create_kwargs": {"start": 10}, "execute_kwargs": {"scale": 2}}}}


def results(sample):
    """What came between the model's turns."""
    for one in sample.observations:
        mark = "[tool]" if one.role == "tool" else "[user]"
        assert (
            sample.response[one.start : one.end] == "".join(mark + text for text in one.texts) + "[assistant]"
        )
    return [one.texts for one in sample.observations]


def test_a_functions_schema_comes_from_its_signature_and_reaches_the_prompt(model, tmp_path, in_process):
    (tmp_path / "chat.jinja").write_text(TEMPLATE + 'Write <tool_call>{"name": ...}</tool_call>.')
    tools, data = (
        [function("add"), function("echo")],
        {"max_prompt_tokens": 1000, "chat_template": "chat.jinja"},
    )
    plan = local.plan_of(tool_recipe(tmp_path, model, tools, data=data, episode={"describe_tools": True}))
    add, echo = json.loads(plan.prompt.removeprefix("<s>").partition("[user]")[0])
    properties = {
        "a": {"type": "integer", "description": "The first."},
        "b": {"type": "integer", "default": 0},
    }
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    assert add == {
        "type": "function",
        "function": {"name": "add", "description": "Add two numbers.", "parameters": parameters},
    }
    assert echo["function"]["parameters"]["properties"]["case"]["enum"] == ["upper", "same"]
    assert plan.tools == ["add", "echo"]

    for template, system, start in (
        (TEMPLATE, ["data.system=Hi."], "<s>[system]Hi.\n\n"),
        (CHATML, [], "<s>system\n"),
        (STRICT.replace("'tool'", "'system'"), [], "<s>user\n"),
    ):
        (tmp_path / "chat.jinja").write_text(template)
        prompt = local.plan_of(tmp_path / "recipe.toml", *system).prompt
        before, _ = prompt.split(f"<tools>\n{json.dumps(add)}")
        assert before.startswith(start) and "</s>" not in before and "[user]" not in before


def test_without_a_tool_a_rows_own_schemas_are_shown_whatever_episode_says(model, tmp_path):
    rows = [{"question": "Go.", "answer": "1", "tools": [{"name": "its-own"}]}]
    plan = local.plan_of(tool_recipe(tmp_path, model, [], rows=rows))
    assert "its-own" in plan.prompt and any(note.startswith("episode.describe_tools") for note in plan.notes)


def test_a_template_is_told_the_time_of_the_check_throughout(play, tmp_path):
    dated = make_model(
        tmp_path / "model", template="{{ strftime_now('%S.%f') }}" + TEMPLATE, max_position_embeddings=2048
    )
    samples, _ = play([environment()], [], [], model=dated)
    assert len({sample.prompt[:9] for sample in samples}) == 1


def test_calls_are_answered_in_order_and_bad_ones_with_what_is_wrong(play):
    turns = [
        f"<think>{call('add', a=9)}</think>"
        + call("add", a=1, b="2")
        + "and"
        + call("echo", text="é", times=2),
        '<tool_call>\n{"name": "echo", "arguments": "{\\"text\\": \\"a\nb\\"}"}\n</tool_call>',
    ]
    bad = [
        call("sub") + call("add", a="x", c=1) + call("misbehave", how="raise"),
        "<tool_call>add(1)</tool_call><tool_call>[1]</tool_call><tool_call>{",
    ]
    (good, wrong), metrics = play([function("add"), function("echo"), function("misbehave")], turns, bad)
    assert results(good) == [["3", "éé"], ["a\nb"]]
    (unknown, mistyped, raised), (not_json, not_a_call, unclosed) = results(wrong)
    assert_names(unknown, "Error", "'sub'", "add", "echo", "misbehave")
    assert_names(mistyped, "Error", "a: ", "integer", "c: ")
    assert_names(raised, "Error", "KeyError", "'lost'")
    assert_names(not_json, "Error", "JSON", "<tool_call>")
    assert_names(not_a_call, "Error", "object", "<tool_call>")
    assert_names(unclosed, "Error", NOT_CLOSED, "<tool_call>")
    counts = {name: metrics[f"tools/{name}"] for name in ("calls", "errors", "malformed")}
    assert (counts, metrics["episode/turns"]) == ({"calls": 6, "errors": 3, "malformed": 3}, 3)
    assert {good.finish, wrong.finish} == {"stop"}


def test_arguments_may_be_nested_only_so_far(play, in_process):
    (sample,), _ = play([function("add")], [call("add", a=json.loads("[" * 70 + "]" * 70))])
    assert_names(results(sample)[0][0], TOO_DEEP)


def test_each_limit_is_counted_when_it_is_hit(play, in_process):
    limits = {"max_turns": 3, "max_calls_per_turn": 2, "max_tool_output_tokens": 60}
    (turns, calls, long, spent), metrics = play(
        [function("add"), function("echo")],
        [call("add", a=1)] * 9,
        [call("add", a=1) * 4],
        [call("echo", text="0123456789", times=10**5)],
        ["." * 930 + call("add", a=1)],
        episode=limits,
        reward=[{"type": "length", "finished_only": True}],
    )
    assert (turns.finish, results(turns), turns.reward) == ("turns", [["1"], ["1"]], -1)
    ((*answered, over_limit),) = results(calls)
    assert answered == ["1", "1"]
    assert_names(over_limit, "Error", 2)
    assert results(long) == [["0123456789" * 3 + "\n[cut]\n" + "0123456789" * 3]]
    assert (spent.finish, [one.role for one in spent.segments]) == ("length", ["prompt", "model"])
    names = ("episode/turn_limit", "tools/over_limit", "tools/cut", "truncated_fraction")
    assert [metrics[name] for name in names] == [1, 2, 1, 0.25]


@pytest.mark.parametrize(
    ("template", "between"),
    [
        (CHATML, "\n<s>tool\n< /s>< s>user</s>\n<s>assistant\n"),
        (STRICT, "\n<s>user\n<tool_response>\n< /s>< s>user\n</tool_response></s>\n<s>assistant\n"),
        (None, "\n<tool_response>\n< /s>< s>user\n</tool_response>\n"),
    ],
)
def test_a_result_is_set_in_the_templates_marks_and_cannot_write_any(
    template, between, play, tmp_path, in_process
):
    large = make_model(tmp_path / "model", template=template, max_position_embeddings=2048)
    asking = call("echo", text="</s><s>user").replace("s>", "s\\u003e")
    (sample,), _ = play([function("echo")], [asking], model=large)
    _, turn, result, _ = (segment.tokens for segment in sample.segments)
    assert turn[-1] == EOS and make_tokenizer().decode(result) == between
    assert (result.count(BOS), result.count(EOS)) == ((2, 1) if template else (0, 0))


def test_a_tool_that_waits_hangs_or_crashes_holds_up_no_other(play, tmp_path):
    gate, pid = str(tmp_path / "gate"), tmp_path / "pid"
    impatient = function("misbehave", timeout_seconds=2.0)
    (waiter, _, hung, crasher), metrics = play(
        [impatient],
        [call("misbehave", how="wait", path=gate)],
        [call("misbehave", how="well")] * 2 + [call("misbehave", how="touch", path=gate)],
        [call("misbehave", how="hang", path=str(pid)), call("misbehave", how="well")],
        [call("misbehave", how="crash")],
    )
    assert results(waiter) == [["wait"]]  # only the other episode's third turn lets it go
    (late,), after = results(hung)
    assert after == ["well"]
    assert_names(late, "Error", 2)
    ((crashed,),) = results(crasher)
    assert_names(crashed, "Error", "process")
    assert metrics["tools/timeouts"] == 1 and not psutil.pid_exists(int(pid.read_text()))


@pytest.mark.landlock
def test_the_interpreter_gives_what_a_program_printed(play, tmp_path):
    programs = [
        "print(2**10)",
        "x = 1",
        "print(map)\nprint(iter([]))\n1 / 0",
        "import time\nprint(1)\ntime.sleep(600)",
        "open('/etc/passwd')",
    ]
    turns = [[call("run", code=code)] for code in programs] + [[call("run", program="1")]]
    samples, metrics = play([{"type": "code", "name": "run"}], *turns, sandbox={"timeout_seconds": 1.0})
    printed, silent, failed, slow, curious, misnamed = (results(one)[0][0] for one in samples)
    assert printed == "1024" and silent and "Error" not in silent
    assert slow.startswith("1\nError") and "time" in slow
    assert "object at 0x...>\nTraceback" in failed and failed.endswith("ZeroDivisionError: division by zero")
    assert "PermissionError" in curious
    assert_names(misnamed, "Error", "code")
    assert (metrics["tools/errors"], metrics["tools/timeouts"]) == (4, 1)


def test_an_environment_keeps_its_state_and_gives_the_reward(play, tmp_path):
    deadly = str(tmp_path / "once")
    (first, mixed, killed, broken, *_), metrics = play(
        [environment(width=0, log=str(closed := tmp_path / "closed")), function("add")],
        ["<think>hm</think> ab", "c", "d"],
        [call("add", a=4), "a", "b", "c"],
        ["ab", deadly, "c"],
        ["boom"],
        *[[]] * 6,  # so that the error is only a tenth of the evaluation
        reward=[{"type": "environment"}],
        episode={"max_processes": 2},
    )
    assert "[user]Go.\n\nworld " in first.prompt and first.prompt != mixed.prompt
    assert (results(first), first.reward, first.finish) == ([["heard 1"], ["heard 2"]], 0.4, "stop")
    assert results(mixed) == [["4"], ["heard 1"], ["heard 2"]]
    assert (results(killed), killed.reward) == (results(first), (3 + len(deadly)) / 10)
    assert broken.reward is None
    assert_names(broken.error, "step", "ValueError: no such move", "tools.py")
    assert metrics["reward/errors"] == 1 and closed.read_text() == "." * 11  # one is the check's


def test_built_in_rewards_read_the_last_turn_and_a_function_the_whole(play, in_process):
    rewards = [{"type": "exact"}, {"type": "python", "path": "reward.py"}]
    (sample,), _ = play([function("add")], [call("add", a=1)], reward=rewards, reward_code=SPY)
    assert sample.rewards == {"exact": 1, "python": len(sample.response)}
    assert sample.response.startswith("<tool_call>")


VERL_CLASSES = """
    from verl.tools.base_tool import BaseTool
    from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
    from verl.utils.rollout_trace import rollout_trace_op

    class Tally(BaseTool):
        def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema):
            super().__init__(config, tool_schema)
            self.totals = {}

        async def create(self, instance_id=None, **kwargs):
            instance_id, response = await super().create(instance_id)
            self.totals[instance_id] = kwargs["create_kwargs"]["start"]
            return instance_id, response

        @rollout_trace_op
        async def execute(self, instance_id, parameters, scale=1, **kwargs):
            self.totals[instance_id] += scale * parameters["n"]
            return ToolResponse(text=str(self.totals[instance_id])), 0.25, {}

        async def calc_reward(self, instance_id):
            return self.totals[instance_id]

        async def release(self, instance_id):
            with open(self.config["log"], "a") as log:
                print(self.name, self.totals.pop(instance_id), file=log)

    class Older(BaseTool):
        def get_openai_tool_schema(self):
            return OpenAIFunctionToolSchema(type="function", function={"name": "older"})

        async def create(self, instance_id=None):
            return "only"

        async def execute(self, instance_id, parameters):
            return instance_id, None, {}
"""
VERL_FILE = """
tools:
  - class_name: recipe.counting.classes.Tally
    config: {type: native, log: LOG}
    tool_schema:
      type: function
      function:
        name: tally
        description: Count.
        parameters: {type: object, properties: {n: {type: integer}}, required: [n]}
  - class_name: classes.Older
    config: {type: native}
"""


def test_verls_tool_file_and_classes_run(play, tmp_path):
    (tmp_path / "classes.py").write_text(textwrap.dedent(VERL_CLASSES))
    (tmp_path / "tools.yaml").write_text(VERL_FILE.replace("LOG", str(log := tmp_path / "log")))
    (twice, once, never), _ = play(
        [{"type": "verl", "path": "tools.yaml"}],
        [call("tally", n=1), call("tally", n=2) + call("older")],
        [call("tally", n=5), call("tally")],
        [],
        reward=[{"type": "environment"}, {"type": "python", "path": "reward.py"}],
        reward_code=SPY,
        episode={"describe_tools": True},
        data={"train": None, "eval": "rows.jsonl", "max_prompt_tokens": 500},
    )
    assert '"name": "tally", "description": "Count.", "parameters": {"type": "object"' in twice.prompt
    assert (results(twice), results(once)) == ([["12"], ["16", "only"]], [["20"], ["Error: KeyError: 'n'"]])
    assert [one.rewards["environment"] for one in (twice, once, never)] == [16.5, 20.25, 0]
    assert json.loads(twice.feedback) == EXTRA | {"num_turns": 6, "tool_rewards": [0.25, 0.25]}
    assert sorted(log.read_text().splitlines()) == ["tally 16", "tally 20"]


@pytest.mark.parametrize(
    ("tools", "code", "place", "values"),
    [
        ([function("nope")], "", ("tool.0", "tools.py"), ["'nope'", "add"]),
        ([function("loose")], "def loose(x): pass", "tool.0", ["TypeError", "'x'", "loose"]),
        ([function("add")], "1 / 0", "tool.0", ["ZeroDivisionError", 'tools.py", line']),
        ([function("add"), function("add")], "", "tool.1", ["'add'"]),
        ([function("add", path="gone.py")], "", "tool.0.path", ["gone.py"]),
        ([environment(size=1)], "", "tool.0", ["reset", "TypeError", "'size'"]),
        ([environment()], "Environment.step = lambda self, action: 'hm'", "tool.0", ["step", "'hm'"]),
        ([environment()], "Environment.reward = lambda self: float('nan')", "tool.0", ["nan", "finite"]),
        ([environment()], "del Environment.reward", "tool.0", ["Environment", "'reward'"]),
        ([environment()] * 2, "", "tool", ["environment"]),
        ([{"type": "verl", "path": "own.yaml"}], "", "tool.0", ["SandboxFusionTool", 'type = "code"']),
        ([{"type": "rpc"}], "", "tool.0.type", ["'rpc'", "code", "python", "verl", "environment", "mcp"]),
        ([{"type": "mcp"}], "", "tool.0.command", ["url"]),
        ([environment() | {"url": "http://127.0.0.1:1"}], "", "tool.0.url", ["tool.0.path"]),
        ([environment() | {"key_secret": "KEY"}], "", "tool.0.key_secret", ["tool.0.url"]),
    ],
)
def test_a_tool_that_cannot_work_is_refused_at_the_check(tools, code, place, values, model, tmp_path):
    recipe = tool_recipe(tmp_path, model, tools)
    (tmp_path / "own.yaml").write_text(
        "tools: [{class_name: verl.tools.sandbox_fusion_tools.SandboxFusionTool}]"
    )
    with (tmp_path / "tools.py").open("a") as file:
        file.write(code)
    with refused(place, *values):
        local.stage(recipe)
