"""The environment variables and the command line that an agent is started with."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from rlctl.errors import BadInput
from rlctl.system.environment import NO_TELEMETRY


def agent_variables(inherited: Mapping[str, str], base_url: str, model: str) -> dict[str, str]:
    """Return the variables that all episodes share. `inherited` is the run's environment."""
    variables = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", **NO_TELEMETRY, **inherited}
    variables.pop("OPENAI_PROXY", None)  # LangChain would use it whatever NO_PROXY says
    for name, other in (("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY")):
        hosts = inherited.get(name) or inherited.get(other)
        variables[name] = (
            "*" if hosts == "*" else ",".join(filter(None, [hosts, urlsplit(base_url).hostname]))
        )
    search_path = [inherited.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    return variables | {
        "PATH": os.pathsep.join(search_path),
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,  # LangChain and LiteLLM prefer this one
        "OPENAI_MODEL": model,
        "OPENAI_DEFAULT_MODEL": model,  # the Agents SDK's
    }


def resolve_command(command: Sequence[str], code: Path, source: Path, search_path: str) -> list[str]:
    """Return the command with its program as a path. Raises BadInput if there is no such program.

    A relative path starts at the run's copy `code`. If the program was not copied, as a virtual environment's
    is not, the path starts at the submitted folder `source`.
    """
    program, *arguments = command
    if "/" not in program:
        found = shutil.which(program, path=search_path)
        if not found and program in ("python", "python3"):
            found = sys.executable
    elif not program.startswith(("/", "../")) and os.path.isfile(code / program):  # noqa: PTH113 (it never raises)
        found = program
    else:
        found = shutil.which(source / os.path.expanduser(program))  # noqa: PTH111 (nor does this)
    if not found:
        raise BadInput(
            "agent.command",
            f"there is no program {program!r:.200}",
            'List a program and its arguments, as in ["python", "agent.py"]. No shell is used.',
        )
    return [str(found), *arguments]
