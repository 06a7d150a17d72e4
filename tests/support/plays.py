"""Tools, environments and models for the tests of episodes and self-play."""

import json
import runpy
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from rlctl.config.schema.tool import FunctionTool
from rlctl.engine.common.trajectory import Completion
from rlctl.engine.rollout.tools import functions
from rlctl.engine.rollout.tools.sessions import Session, ToolHost
from rlctl.engine.workers.inference_worker import InferenceWorker
from tests.support.models import EOS, make_phrase_model, make_tokenizer
from tests.support.recipes import write_recipe

TOOLS = '''
    import ctypes, os, signal, time
    from pathlib import Path
    from typing import Literal

    def add(a: int, b: int = 0) -> int:
        """Add two numbers.

        Args:
            a: The first.
        """
        return a + b

    async def echo(text: str, times: int = 1, case: Literal["upper", "same"] = "same") -> str:
        return text * times

    def misbehave(how: str, path: str = "") -> str:
        if how == "wait":
            while not Path(path).exists():
                time.sleep(0.01)
        if how == "touch":
            Path(path).touch()
        if how == "hang":
            Path(path).write_text(str(os.getpid()))
            ctypes.PyDLL(None).pause()  # like a long call into C, this holds the GIL
        if how == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if how == "raise":
            raise KeyError("lost")
        return how

    class Environment:
        """It counts what it hears."""

        def __init__(self, turns=3, width=1, log=os.devnull):
            self.turns, self.width, self.log = turns, width, log

        def close(self):
            with open(self.log, "a") as log:
                log.write(".")

        def reset(self, ground_truth, extra_info, seed):
            self.heard = []
            return f"world {seed % 1000}"

        def step(self, action):
            self.heard.append(action)
            if action == "boom":
                raise ValueError("no such move")
            if action.startswith("/") and not Path(action).exists():
                Path(action).touch()
                os.kill(os.getppid(), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
            return f"heard {len(self.heard)}" + "." * self.width * len(action), len(self.heard) == self.turns

        def reward(self):
            return sum(map(len, self.heard)) / 10
'''


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def function(name, **more):
    return {"type": "python", "path": "tools.py", "function": name, **more}


def environment(**kwargs):
    return {"type": "environment", "path": "tools.py", "kwargs": kwargs}


def tool_recipe(folder, model, tools, **tables):
    usual = {"episode": {"describe_tools": False}, "data": {"max_prompt_tokens": 128}}
    usual["rollout"] = {"max_response_tokens": 300}
    for name, keys in tables.items():
        usual[name] = usual.get(name, {}) | keys if isinstance(keys, dict) else keys
    recipe = write_recipe(folder, model, tool=tools, **usual)
    (folder / "tools.py").write_text(textwrap.dedent(TOOLS))
    return recipe


def script(monkeypatch, say):
    """The sampler writes `say(request)`."""
    tokenizer = make_tokenizer()

    def sample(self, requests, *_):
        completions = {}
        for id, request in requests.items():
            tokens = [*tokenizer.encode(say(request), add_special_tokens=False), EOS][: request.max_tokens]
            values = np.full(len(tokens), -5.5, np.float32)
            completions[id] = Completion(tokens, values, -values, "stop" if tokens[-1] == EOS else "length")
        return completions

    monkeypatch.setattr(InferenceWorker, "sample", sample)


def call_functions_in_process(monkeypatch):
    """Function tools get no host process, which would import pydantic anew. Other tools keep theirs."""
    start, ask, adapters = ToolHost.start, Session.ask, {}

    async def start_here(host):
        if isinstance(host.settings, FunctionTool):
            adapters[host] = functions.FunctionAdapter(host.settings)
            host.schemas = adapters[host].schemas
        else:
            await start(host)

    async def ask_here(session, method, *arguments):
        if adapter := adapters.get(session._host):
            with ThreadPoolExecutor(1) as thread:  # an async function needs a thread with no running loop
                return thread.submit(getattr(adapter, method), *arguments).result()
        return await ask(session, method, *arguments)

    monkeypatch.setattr(functions, "load_callable", lambda path, name: runpy.run_path(path)[name])
    monkeypatch.setattr(ToolHost, "start", start_here)
    monkeypatch.setattr(Session, "ask", ask_here)


def make_caller(folder, architecture="qwen3"):
    calls = [call("add", a=n, b=1) for n in range(150)] + [
        call("python", code=f"print({n}**2)") for n in range(50)
    ]
    return make_phrase_model(folder, calls, architecture)


def make_player(folder):
    """Each of its phrases is a proposal of any type, and an answer to any."""
    blocks = "```python\ndef f(x):\n    return x % {}\n```\n```input\n{}\n```\n```input\n{}\n```\n"
    blocks += "```output\n{}\n```\n```hint\nRests.\n```\n"
    phrases = [blocks.format(2 + n % 3, 100 + n % 7, n, n // 3 % 2) for n in range(300)]
    return make_phrase_model(folder, phrases)


def selfplay_recipe(folder, model, algorithm=(), **tables):
    usual = {
        "algorithm": {
            "type": "selfplay",
            "induction_inputs": 2,
            "attempts": 4,
            "references": 1,
            **dict(algorithm),
        },
        "data": {"train": None, "max_prompt_tokens": 400},
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 1, "max_response_tokens": 8},
        "reward": None,
    }
    for name, keys in tables.items():
        usual[name] = (usual.get(name) or {}) | keys if isinstance(keys, dict) else keys
    return write_recipe(folder, model, **usual)
