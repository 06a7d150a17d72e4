"""Every reporting command, on a real run that learnt to write small letters."""

import hashlib
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.local import read_checkpoint
from tests.support.refusals import assert_names

ON_POLICY_METRICS = {
    *("reward/mean", "loss", "entropy", "grad_norm", "lr", "response_tokens/mean", "truncated_fraction"),
    *("logprob_gap/max", "logprob_gap/mean", "logprob_gap/tokens", "zero_variance_fraction", "reward/errors"),
    *("tokens_per_s", "time/step", "time/sample", "time/reward", "time/train"),
}


def test_follow_shows_reward_and_time_left_and_says_what_to_type_next(rlctl, finished):
    steps = rlctl.json("metrics", finished.id)
    progress, _, summary = finished.printed.partition("succeeded")
    assert re.search(rf"7/20 .*{steps[7]['reward/mean']:.3f} .*\ds", progress)
    assert_names(
        summary, *(f"{steps[step]['eval/reward']:.2f}" for step in (0, 20)), f"rlctl export {finished.id}"
    )


def test_in_a_terminal_follow_draws_a_bar_and_the_ui_opens_a_run(rlctl, finished):
    assert "━" * 10 in rlctl.in_terminal("wait", finished.id, "--follow", until_shown="20/20")
    assert "Smooth" in rlctl.in_terminal("tui", "letters", until_shown=finished.id, then_type="q")


def test_a_run_is_found_by_id_by_its_start_and_by_name(rlctl, finished):
    shown = rlctl.json("show", finished.id)
    assert rlctl.json("show", finished.id[:6]) == rlctl.json("show", "letters") == shown
    wanted = {"name": "letters", "state": "succeeded", "reason": "", "step": 20, "steps": 20, "workers": []}
    assert shown.items() >= wanted.items()
    _, best = max((step["eval/reward"], step["step"]) for step in rlctl.json("metrics", finished.id)[10::10])
    assert shown["checkpoints"] == sorted({best, 15, 20})
    assert [attempt["outcome"] for attempt in shown["attempts"]] == ["succeeded"]
    assert sorted(path.name for path in Path(shown["dir"], "checkpoints").iterdir()) == [
        f"step-{step:06}" for step in shown["checkpoints"]
    ]
    assert "20 of 20" in rlctl("show", finished.id).stdout
    assert finished.id in {run["id"] for run in rlctl.json("ls")}
    assert f"{finished.id}  letters" in rlctl("ls", "--all").stdout
    assert rlctl("wait", finished.id).stdout == f"{finished.id} succeeded\n"


def test_metrics_have_every_step_and_show_learning(rlctl, finished):
    steps = rlctl.json("metrics", finished.id)
    assert [step["step"] for step in steps] == list(range(21))
    assert [step["step"] for step in steps if "eval/reward" in step] == [0, 10, 20]
    assert steps[0]["eval/reward"] < 0.3 and steps[20]["eval/reward"] > 0.6
    first = steps[1]
    assert first.keys() >= ON_POLICY_METRICS | {"reward/parts/python/length"}
    parts = (first[f"time/{part}"] for part in ("sample", "reward", "tools", "score", "train", "other"))
    assert sum(parts) == pytest.approx(first["time/step"])
    assert rlctl("metrics", finished.id, "lr").stdout.split()[:6] == ["step", "lr", "0", "-", "1", "0.01"]
    rlctl.refuses("metrics", finished.id, "nonsense", at="nonsense", naming=["reward/mean"])


def test_samples_agree_with_the_metrics_and_can_be_filtered(rlctl, finished):
    steps, samples = rlctl.json("metrics", finished.id), rlctl.json("samples", finished.id, "--step=3")
    assert len(samples) == 24
    assert_names(rlctl("samples", finished.id, "--step=99").stderr, 20)
    assert samples[0].keys() >= {
        "step",
        "row",
        "prompt",
        "response",
        "reward",
        "rewards",
        "advantage",
        "finish",
        "error",
    }
    rewards = [sample["reward"] for sample in samples if sample["error"] is None]
    assert sum(rewards) / len(rewards) == pytest.approx(steps[3]["reward/mean"])
    assert {sample["step"] for sample in rlctl.json("samples", finished.id)} == {20}
    worst = rlctl.json("samples", finished.id, "--step=3", "--worst", "--limit=5")
    assert [sample["reward"] for sample in worst] == sorted(rewards)[:5]
    assert {sample["advantage"] for sample in rlctl.json("samples", finished.id, "--eval", "--step=0")} == {
        None
    }

    errored = rlctl.json("samples", finished.id, "--errored")
    assert len(errored) == sum(step.get("reward/errors", 0) for step in steps) > 0
    assert all(
        sample["row"] == 6 and sample["reward"] is None and "ValueError: odd" in sample["error"]
        for sample in errored
    )


def test_text_from_data_and_rewards_cannot_act_on_the_terminal(rlctl, finished):
    for command, shown in (("samples", r"[/bold] \x1b[31m 漢字"), ("logs", r"[/bold] \x1b[2J")):
        printed = rlctl(command, finished.id).stdout
        assert shown in printed
        assert "\x1b" not in printed


def test_the_run_has_its_own_environment_and_its_log_can_be_followed(rlctl, finished):
    lines = rlctl.json("logs", finished.id)
    assert {line["text"].split("2J ")[1] for line in lines if line["role"] == "reward"} == {
        "hello <MY_KEY> None"
    }
    assert any("native kernels" in line["text"] for line in lines)
    assert [
        json.loads(line) for line in rlctl("logs", finished.id, "-f", "--json").stdout.splitlines()
    ] == lines


def test_the_export_loads_in_transformers_and_keeps_the_gain(rlctl, finished, tmp_path):
    assert rlctl.json("export", finished.id, tmp_path / "out")["step"] == 20
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    saved = read_checkpoint(Path(rlctl.json("show", finished.id)["dir"]), 20)
    assert all(torch.equal(weight, saved[name]) for name, weight in model.named_parameters())

    modes = {(tmp_path / "out" / name).stat().st_mode for name in ("model.safetensors", "config.json")}
    assert len(modes) == 1

    chat = [{"role": "user", "content": "3 [/bold] \x1b[31m 漢字"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    completion = model.generate(**prompt, max_new_tokens=8, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    assert tokenizer.decode(completion)[0].islower()

    card = (tmp_path / "out" / "README.md").read_text()
    assert hashlib.sha256((finished.recipe.parent / "rows.jsonl").read_bytes()).hexdigest() in card
    assert "| eval/reward |" in card and '"lr": 0.01' in card
    assert "a-private-address" not in card
    rlctl.refuses("export", finished.id, tmp_path / "out", at=tmp_path / "out", naming=["empty"])


def test_export_takes_the_best_step_and_a_dtype_and_refuses_a_step_that_is_gone(rlctl, finished, tmp_path):
    (tmp_path / "best").mkdir()
    folder = (tmp_path / "best").stat().st_ino
    assert rlctl.json("export", "letters@best", ".", "--dtype=bfloat16", cwd=tmp_path / "best")["step"] == 20
    assert (tmp_path / "best").stat().st_ino == folder
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "best").dtype == torch.bfloat16
    rlctl.refuses("export", "letters@5", tmp_path / "old", at="letters@5", naming=["15, 20"])
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize("command", ["cancel", "pause", "resume"])
def test_a_run_that_succeeded_cannot_be_steered(command, rlctl, finished):
    rlctl.refuses(command, finished.id, at=finished.id, naming=["succeeded"])


def test_a_runs_time_is_accounted_for(rlctl, finished):
    shown, steps = rlctl.json("show", finished.id), rlctl.json("metrics", finished.id)
    seconds, (attempt,) = shown["seconds"], shown["attempts"]
    assert sum(seconds.values()) == pytest.approx(attempt["ended_at"] - shown["submitted_at"], abs=0.1)
    assert seconds["sampling"] == pytest.approx(sum(step.get("time/sample", 0) for step in steps))
    assert seconds["redone"] == 0
    assert all(seconds[part] > 0 for part in ("queued", "starting", "rewarding", "training", "saving"))
    assert "sampling" in rlctl("show", finished.id).stdout


def test_a_secret_is_in_no_log_event_or_record_and_in_no_file_but_the_runs_environment(rlctl, finished):
    for command in ("logs", "events", "show"):
        assert finished.secret not in rlctl(command, finished.id, "--json").stdout
    assert "<MY_KEY>" in rlctl("logs", finished.id).stdout
    files = [path for folder in (rlctl.home.root, rlctl.home.sockets()) for path in folder.rglob("*")]
    holders = [path for path in files if path.is_file() and finished.secret.encode() in path.read_bytes()]
    assert holders == [rlctl.home.runs / finished.id / "environment.json"]
    assert holders[0].stat().st_mode & 0o777 == 0o600
