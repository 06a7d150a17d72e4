"""The `export` command, which writes a checkpoint in the Hugging Face format."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from rlctl.cli.arguments import CheckpointName, Json
from rlctl.cli.output import echo, echo_err, print_json
from rlctl.client.checkpoint_history import CheckpointHistory
from rlctl.client.connection import connect
from rlctl.client.jobs import run_job
from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.run import export_folder, export_upload
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from rlctl.system.environment import Environment
from rlctl.text.urls import require_store_url, url_scheme


def export(
    run: CheckpointName,
    dir: Annotated[str, Parameter(help="A new or empty folder, or its URL.")],
    /,
    *,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        Parameter(help="By default, the run's compute dtype; for an adapter, float32."),
    ] = None,
    adapter: Annotated[
        bool, Parameter(help="Write a LoRA run's peft adapter, not the merged model.")
    ] = False,
    json: Json = False,
) -> None:
    """Write a checkpoint as a folder that transformers loads, with a model card."""
    is_remote = bool(url_scheme(dir))
    target = require_store_url("DIR", dir) if is_remote else str(Path(dir).resolve())
    name, _, which = run.partition("@")
    with connect() as client:
        detail = client.ask(protocol.GetRun(name))
        history = CheckpointHistory.read(detail, client.ask, client.ask)
        metrics = {int(row["step"]): row for row in client.ask(protocol.GetMetrics(detail.id))}
    folder = RunFolder(Path(detail.dir))
    if not folder.plan.exists():
        raise BadInput(run, f"its folder {detail.dir} is not on this machine", "Export on the daemon's host.")
    step = history.choose(CheckpointFolder(folder.checkpoints), run, which)
    results = {"Start": metrics.get(1, {}) | metrics.get(0, {})}
    if step > 0:
        results[f"Step {step}"] = metrics.get(step, {})
    writing = export_upload.writing(target, folder.root) if is_remote else export_folder.writing(Path(target))
    with writing as scratch:
        options: dict[str, Any] = {"step": step, "dtype": dtype, "results": results, "adapter": adapter}
        run_job("export", Environment.capture({}, ()), folder=detail.dir, target=str(scratch), **options)
    if step == 0 and which == "best":
        score = f", with {history.describe_score(0)}" if 0 in history.evaluations else ""
        echo_err(f"The best is step 0, the untrained starting model{score}: no trained step scored higher.")
    elif step == 0:
        echo_err("This is step 0, the untrained starting model.")
    elif step != detail.step:
        echo_err(f"This is the checkpoint of step {step}. The run reached step {detail.step}.")
    if json:
        print_json({"run": detail.id, "step": step, "dir": target})
    else:
        echo(target)
