"""Weights & Biases: a run there for each edition, with one row for each step."""

import os
import shutil
from pathlib import Path

from rlctl.config.schema.tracking import WANDB_KEY, Tracking
from rlctl.rpc.reports import RunDetail, Step
from rlctl.run.events import State
from rlctl.run.plan import shareable

_PUBLIC_SERVER = "https://api.wandb.ai"
_NOWHERE = "http://127.0.0.1:0"


class WandbRuns:
    def __init__(self, run: RunDetail, settings: Tracking, folder: Path) -> None:
        self._ours, self._settings, self._folder = run, settings, folder
        self._messages = _Messages()
        # wandb reads these when it is imported. The recipe alone says where metrics go.
        for name in [name for name in os.environ if name.startswith("WANDB_") and name != WANDB_KEY]:
            del os.environ[name]
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        os.environ["WANDB_BASE_URL"] = settings.wandb_url or _PUBLIC_SERVER
        os.environ["WANDB_MODE"] = "offline" if settings.wandb_offline else "online"
        for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            os.environ[name] = str(folder)

    def open(self, edition: int) -> int:
        import wandb

        ours, settings = self._ours, self._settings
        # Its files are written anew, so that offline there is one set, which is whole.
        shutil.rmtree(self._folder / "wandb", ignore_errors=True)
        self._theirs = wandb.init(
            id=ours.id if edition == 1 else f"{ours.id}-{edition}",
            name=ours.name,
            entity=settings.wandb_entity,
            project=settings.wandb_project,
            config=shareable(ours.starting_recipe),
            resume=None if settings.wandb_offline else "allow",
            settings=wandb.Settings(
                init_timeout=settings.timeout_seconds,
                finish_timeout=settings.timeout_seconds,
                finish_timeout_raises=True,
                stop_fn=lambda: None,  # its stop button is not for rlctl's runs
                console="off",
                disable_git=True,
                save_code=False,
                x_save_requirements=False,
                # Its watch on the machine would describe the wrong one, and can ask a cloud metadata address.
                x_disable_stats=True,
                x_disable_meta=True,
                x_disable_machine_info=True,
                x_stats_coreweave_metadata_base_url=_NOWHERE,
            ),
        )
        wandb.termsetup(wandb.Settings(silent=True), self._messages)
        return 0  # wandb ignores the steps that its server has, and does not say which those are

    def add(self, steps: list[Step]) -> None:
        self._messages.require_uploading()
        for step in steps:
            values = {name: value for name, value in step.items() if name != "step"}
            self._theirs.log(values, step=int(step["step"]), commit=True)

    def withdraw(self) -> None:
        self._theirs.tags = (*(self._theirs.tags or ()), "replaced")
        self._theirs.finish(exit_code=1)

    def close(self, state: State) -> None:
        self._theirs.finish(exit_code=int(state == "failed"))
        self._messages.require_uploading()


class _Messages:
    """When its server refuses rows, wandb stops uploading, and only prints a warning."""

    def __init__(self) -> None:
        self._gave_up = False

    def info(self, msg: str) -> None:
        self._gave_up |= "Fatal error while uploading" in msg

    warning = error = info

    def require_uploading(self) -> None:
        if self._gave_up:
            raise ConnectionError("the server refused the metrics")
