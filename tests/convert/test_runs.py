"""Converted recipes train on a CPU, with only their model, data, sizes, device and engine changed."""

import textwrap

import pyarrow
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file

from tests.engine.sandbox.test_remote_sandbox import server  # noqa: F401 (a fixture)
from tests.support import launches, local
from tests.support.models import make_phrase_model
from tests.support.plays import call
from tests.support.recipes import VARIED_REWARD

ON_A_CPU = ["resources.accelerator=cpu", "resources.devices_per_node=1"]
PRINTS_ONE = '{"type": "stdin_stdout", "fn_name": null, "input": [""], "output": ["1"]}'
SANDBOX_REWARD = """
    import json, urllib.request

    def compute_score(data_source, solution_str, ground_truth, extra_info, sandbox_fusion_url, return_dict):
        if "```python" not in solution_str:
            return {"score": 0.0}
        config = {"language": "python", "extra": {"run_all_cases": True}}
        config["provided_data"] = {"test_cases": json.loads(ground_truth)}
        program = solution_str[solution_str.rindex("```python"):].partition("\\n```")[0] + "\\n```"
        body = json.dumps({"completion": program, "config": config}).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(sandbox_fusion_url, body) as answer:
            return {"score": float(json.load(answer)["accepted"])}
"""
SANDBOX_TOOL = """
    tools:
      - class_name: verl.tools.scalebox_tool.ScaleBoxTool
        config: {type: native, scalebox_url: "http://127.0.0.1:1/run_code", default_timeout: 20}
        tool_schema: {type: function, function: {name: code_interpreter}}
"""


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def verls_rows(folder, truth, name="Task"):
    row = {"data_source": "mine", "reward_model": {"ground_truth": truth}}
    rows = [row | {"prompt": [{"role": "user", "content": f"{name} {n}"}]} for n in range(8)]
    return write_parquet(folder / f"{name}.parquet", rows)


def written(folder, tool, arguments):
    (folder / "recipe.toml").write_text(launches.converted(tool, *arguments).text)
    return folder / "recipe.toml"


def code_with_tools(folder, url):
    """The recipe, and the keys that make it run here. So are the next two."""
    calls = [call("code_interpreter", code=f"print({n} * 1001)") for n in range(100, 200)]
    programs = [f"```python\nprint({n} % 2)\n```" for n in range(200)]
    model, rows = make_phrase_model(folder / "model", calls + programs), verls_rows(folder, PRINTS_ONE)
    held_out = verls_rows(folder, PRINTS_ONE, "Test")
    (folder / "reward.py").write_text(textwrap.dedent(SANDBOX_REWARD))
    (folder / "tools.yaml").write_text(textwrap.dedent(SANDBOX_TOOL))
    return written(folder, "verl", launches.code_with_tools(folder / "tools.yaml")), [
        *(f"model.path={model}", f"data.train={rows}", f"data.eval={held_out}", *ON_A_CPU),
        *("rollout.prompts_per_step=4", "rollout.max_response_tokens=96", "train.steps=2"),
        *("rollout.engine=native", f"sandbox.url={url}"),
        f"reward.0.kwargs.sandbox_fusion_url={url}/common_evaluate_batch",
    ]


def distillation(folder, model):
    (folder / "reward.py").write_text(textwrap.dedent(VARIED_REWARD))
    return written(folder, "verl", launches.distillation()), [
        *(f"model.path={model}", f"teacher.0.path={model}", f"data.train={verls_rows(folder, 'any')}"),
        *(*ON_A_CPU, "rollout.engine=native", "teacher.0.engine=native", "teacher.0.devices_per_node=0"),
        "rollout.expert_parallel=1",
    ]


def arithmetic(folder, exact):
    model = make_phrase_model(
        folder / "model", [f"{' ' * (n // 2)} \\boxed{{{n % 2}}}. " for n in range(200)]
    )
    rows = [{"messages": [{"role": "user", "content": f"{n} mod 2?"}], "label": str(n % 2)} for n in range(8)]
    return written(folder, "miles", launches.arithmetic(exact)), [
        *(f"model.path={model}", f"data.train={write_parquet(folder / 'rows.parquet', rows)}"),
        *("resources.accelerator=cpu", "rollout.prompts_per_step=2", "rollout.max_response_tokens=8"),
        *("train.steps=2", *["rollout.engine=native"] * (not exact)),
    ]


def test_grpo_with_a_sandbox_tool_and_a_sandbox_reward_trains(tmp_path, server):  # noqa: F811
    recipe, overrides = code_with_tools(tmp_path, server.url)
    result = local.run(recipe, *overrides, "rollout.speculation=auto")  # the script's draft model is not here
    assert result.state == "succeeded", result.end
    assert {path for path, *_ in server.seen} == {"/run_code", "/common_evaluate_batch"}
    samples = result.samples(1)
    assert len(samples) == 4 * 8 and {sample.reward for sample in samples} == {0, 1}
    products = [str(n * 1001) for n in range(100, 200)]  # only the server can have written one
    assert any(product in sample.response for sample in samples for product in products)
    assert result.metrics[2]["grad_norm"] > 0 and result.metrics[2]["kl"] > 0
    assert "eval/reward" in result.metrics[0]


def test_distillation_with_task_rewards_trains(tmp_path, model_of):
    model = model_of("qwen3_moe")
    recipe, overrides = distillation(tmp_path, model)
    result = local.run(recipe, *overrides)
    assert result.state == "succeeded", result.end
    assert sorted(result.metrics) == [1, 2, 3, 4, 5] and "divergence" in result.metrics[5]
    # With one sample a prompt, verl's advantage is the reward. Its rows keep their order.
    assert [(sample.row, sample.advantage) for sample in result.samples(2)] == [
        (row, pytest.approx(sample.reward)) for row, sample in zip((3, 4), result.samples(2), strict=True)
    ]
    name = "model.layers.0.self_attn.q_proj.weight"
    before, after = load_file(model / "model.safetensors")[name], result.tensors(5)[name]
    assert after.dtype == torch.bfloat16 and not torch.equal(before.bfloat16(), after)


@pytest.mark.parametrize("exact", [True, False])
def test_miles_grpo_trains(tmp_path, exact):
    recipe, overrides = arithmetic(tmp_path, exact)
    result = local.run(recipe, *overrides)
    assert result.state == "succeeded", result.end
    assert {sample.reward for sample in result.samples(1)} == {0, 1}
    assert result.metrics[1]["grad_norm"] > 0
    assert result.metrics[2]["logprob_gap/max"] <= (0 if exact else 1e-4)
