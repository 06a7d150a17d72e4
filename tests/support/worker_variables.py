"""Has a home's workers note their environment, at the moment when they begin to import the engine."""

import json
from pathlib import Path

_HOOK = """
def _note_variables(event, arguments):
    if event == "import" and arguments[0] == "rlctl.engine.workers.roles":
        import json, os
        with open("/proc/self/environ") as start, open({path!r}, "a") as notes:
            at_start = dict(entry.partition("=")[::2] for entry in start.read().split("\\0"))
            notes.write(json.dumps([dict(os.environ), at_start]) + "\\n")

__import__("sys").addaudithook(_note_variables)
"""


def note_worker_variables(cli):
    """Return a function that lists each worker's variables, and those with which its interpreter started."""
    path = Path(cli.mark).with_name("worker-variables.jsonl")
    with Path(cli.mark, "sitecustomize.py").open("a") as file:
        file.write(_HOOK.format(path=str(path)))
    return lambda: [json.loads(line) for line in path.read_text().splitlines()]
