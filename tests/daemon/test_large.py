"""A LoRA run through the daemon: on two ranks, then on one, exported, and as the start of another."""

from pathlib import Path

import peft

import rlctl as package
from tests.support import local
from tests.support.models import load_plain
from tests.support.recipes import write_recipe
from tests.support.records import STAY_QUEUED
from tests.support.reference import distance


def test_an_adapter_goes_from_two_ranks_to_one_to_peft_and_into_another_run(rlctl, model, tmp_path):
    def weights(run, step):
        return local.read_checkpoint(Path(rlctl.show(run)["dir"]), step)

    train = {"steps": 2, "lr": 1e-2, "eps": 1e-3, "offload": ["optimizer"]}
    recipe = write_recipe(tmp_path, model, lora={"rank": 4}, train=train, checkpoint={"every_steps": 1})
    rlctl("wait", run := rlctl.queue(recipe, "resources.devices_per_node=2"))
    rlctl.refuses("fork", f"{run}@1", "--set=lora.rank=8", at="--set lora")
    fork = rlctl("fork", f"{run}@1", *STAY_QUEUED).stdout.strip()
    with rlctl.shell():
        package.Run(fork).resume(set={"resources.devices_per_node": 1})
    (change,) = rlctl.json("wait", fork)["edits"]
    assert (change["step"], change["values"]["resources.devices_per_node"]) == (2, 1)
    assert len([*Path(rlctl.show(fork)["dir"]).glob("checkpoints/step-000002/weights-*")]) == 1
    assert (
        distance(weights(fork, 2), weights(run, 2)) < 1e-4 < 1e-2 < distance(weights(run, 1), weights(run, 2))
    )

    rlctl("export", run, tmp_path / "adapter", "--adapter")
    merged = peft.PeftModel.from_pretrained(load_plain(model), tmp_path / "adapter").merge_and_unload()
    assert "trained further" in rlctl("check", recipe, f"--set=model.path=run:{run}").stdout
    new_adapter = f"model.path=run:{run}", "lora.rank=2", "train.lr=0.0", "train.steps=1"
    rlctl("wait", child := rlctl.submit(recipe, *new_adapter))
    rlctl("export", child, tmp_path / "merged")
    assert distance(load_plain(tmp_path / "merged").state_dict(), merged.state_dict()) < 1e-6
    rlctl.refuses("submit", recipe, f"--set=model.path=run:{child}", at="model.path", naming=["rlctl export"])
