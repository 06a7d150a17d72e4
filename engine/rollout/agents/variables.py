"""The environment variables that an agent is started with."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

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
