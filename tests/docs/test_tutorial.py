"""The tutorial's files and commands, taken from its Markdown and run through a real daemon."""

import json
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import transformers

from tests.docs.pages import DOCS, code_blocks
from tests.support.models import load_plain

TUTORIAL = DOCS / "tutorial.md"
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The installation needs the network, and the UI waits for keys.
NOT_RUN = ("make install", "source .venv/bin/activate", "rlctl tui cities")


def follow_tutorial(rlctl, model):
    """Save each file and run each command, in order. Yields every command with its finished process."""
    for block in code_blocks(TUTORIAL):
        if block.file_name:
            Path(block.file_name).write_text(block.text.replace(HUB_MODEL, str(model)))
        elif block.language == "bash":
            for command in block.text.splitlines():
                if command not in NOT_RUN:
                    yield command, run_command(rlctl, command)


def run_command(rlctl, command):
    program, *arguments = shlex.split(command, comments=True)
    if program == "rlctl":
        return rlctl(*arguments)
    assert program == "python", f"the test cannot run {command!r}"
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process


def test_the_tutorial_leads_from_a_data_file_to_an_exported_model(own_rlctl, model, tmp_path, monkeypatch):
    folder = tmp_path / "tutorial"
    folder.mkdir()
    monkeypatch.chdir(folder)

    printed = {}
    for command, process in follow_tutorial(own_rlctl, model):
        printed[command] = process.stdout
        if command.startswith("rlctl submit"):  # a later command removes the run
            run = own_rlctl.json("show", "cities")
            metrics = own_rlctl.json("metrics", "cities")
            samples = own_rlctl.json("samples", "cities", "--step=1")

    def output_of(start):
        return next(output for command, output in printed.items() if command.startswith(start))

    (example_row,) = [block.text for block in code_blocks(TUTORIAL) if block.language == "json"]
    assert example_row in Path("train.jsonl").read_text()
    for value in ("148", "32", "1.094", json.loads(example_row)["question"]):
        assert value in output_of("rlctl check")

    assert (run["state"], run["step"]) == ("succeeded", 16)
    assert [step["step"] for step in metrics if "eval/reward/parts/python/correct" in step] == [0, 8, 16]
    assert "succeeded" in output_of("rlctl ls")
    assert "eval/reward/parts/python/correct" in output_of("rlctl metrics")
    assert output_of("rlctl samples cities --step").count("advantage") == 3
    assert output_of("rlctl samples cities --eval").count("advantage") == 3

    # A model with random weights names no city, so it earns only the bonus for brevity.
    assert {sample["finish"] for sample in samples} == {"stop", "length"}
    for sample in samples:
        bonus = 0.1 * (1 - len(sample["response"]) / 100)
        assert sample["reward"] == pytest.approx(bonus if sample["finish"] == "stop" else 0)

    assert not torch.equal(load_plain("cities-model").lm_head.weight, load_plain(model).lm_head.weight)
    tokenizer = transformers.AutoTokenizer.from_pretrained("cities-model")
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Where?"}], tokenize=False)
    assert tomllib.loads(Path("cities.toml").read_text())["data"]["system"] in prompt
    assert "python try_model.py" in printed

    assert not Path(run["dir"]).exists()
    own_rlctl("daemon", "status", status=3)
