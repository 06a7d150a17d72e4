"""Logs to Weights & Biases: one W&B run for each revision, with one row for each step."""

import os
import shutil
from pathlib import Path

from rlctl.config.schema.tracking import WANDB_KEY, Tracking
from rlctl.rpc.reports import RunDetail, Step
from rlctl.run.events import State
from rlctl.run.plan import shareable

_PUBLIC_SERVER = "https://api.wandb.ai"
_NOWHERE = "http://127.0.0.1:0"


class WandbTracker:
    def __init__(self, run: RunDetail, settings: Tracking, folder: Path) -> None:
        self._run = run
        self._settings = settings
        self._folder = folder
        self._uploads = _UploadWatcher()
        # wandb reads these when it is imported. The recipe alone says where metrics go.
        for name in [name for name in os.environ if name.startswith("WANDB_") and name != WANDB_KEY]:
            del os.environ[name]
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        os.environ["WANDB_BASE_URL"] = settings.wandb_url or _PUBLIC_SERVER
        os.environ["WANDB_MODE"] = "offline" if settings.wandb_offline else "online"
        for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            os.environ[name] = str(folder)

    def open(self, revision: int) -> int:
        import wandb

        run, settings = self._run, self._settings
        # Rewrite wandb's files from scratch, so that an offline run has exactly one complete set.
        shutil.rmtree(self._folder / "wandb", ignore_errors=True)
        self._wandb_run = wandb.init(
            id=run.id if revision == 1 else f"{run.id}-{revision}",
            name=run.name,
            entity=settings.wandb_entity,
            project=settings.wandb_project,
            config=shareable(run.starting_recipe),
            resume=None if settings.wandb_offline else "allow",
            settings=wandb.Settings(
                init_timeout=settings.timeout_seconds,
                finish_timeout=settings.timeout_seconds,
                finish_timeout_raises=True,
                stop_fn=lambda: None,  # W&B's stop button must not act on rlctl's runs
                console="off",
                disable_git=True,
                save_code=False,
                x_save_requirements=False,
                # System metrics would describe the wrong machine, and can query a cloud metadata address.
                x_disable_stats=True,
                x_disable_meta=True,
                x_disable_machine_info=True,
                x_stats_coreweave_metadata_base_url=_NOWHERE,
            ),
        )
        wandb.termsetup(wandb.Settings(silent=True), self._uploads)
        return 0  # wandb ignores the steps that its server has, and does not say which those are

    def add(self, steps: list[Step]) -> None:
        self._uploads.raise_if_failed()
        for step in steps:
            values = {name: value for name, value in step.items() if name != "step"}
            self._wandb_run.log(values, step=int(step["step"]), commit=True)

    def discard(self) -> None:
        self._wandb_run.tags = (*(self._wandb_run.tags or ()), "replaced")
        self._wandb_run.finish(exit_code=1)

    def close(self, state: State) -> None:
        self._wandb_run.finish(exit_code=1 if state == "failed" else 0)
        self._uploads.raise_if_failed()


class _UploadWatcher:
    """A logger for wandb, which stops uploading with only a warning when its server refuses rows."""

    def __init__(self) -> None:
        self._failed = False

    def info(self, msg: str) -> None:
        self._failed |= "Fatal error while uploading" in msg

    warning = error = info

    def raise_if_failed(self) -> None:
        if self._failed:
            raise ConnectionError("the server refused the metrics")
