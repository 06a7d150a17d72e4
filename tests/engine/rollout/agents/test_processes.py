"""An agent's processes: what they are given, how their ends are judged, and that none is left."""

import asyncio
import contextlib
import json
import os
import random
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import tomlkit

from rlctl.config.load import recipe_file
from rlctl.engine.endpoint.types import ApiError, ChatMessage, ChatResult, Choice
from rlctl.engine.rollout.agents import admission
from rlctl.engine.rollout.agents.processes import AgentKilled, AgentProcesses
from rlctl.run import code
from rlctl.system.processes import is_alive
from tests.support.agent_calls import ASK
from tests.support.refusals import assert_names, refused

SCRIPTED = """
    import json, os, random, signal, subprocess, sys, time
    from ask import ask

    def run(row):
        names = dict(globals())
        exec(row["code"], names)
        return names.get("reward")

    if __name__ == "__main__":
        run(json.load(sys.stdin))
"""
COMMAND, FUNCTION = {"command": ["python", "-S", "agent.py"]}, {"path": "agent.py"}
LEAVE_CHILD = "child = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"


class Model:
    """Keeps the text of each call, and answers it after `before_answer`."""

    def __init__(self, before_answer=None):
        self.heard = []
        self._before_answer = before_answer

    async def complete(self, request):
        self.heard.append(request.messages[-1].content)
        if self._before_answer:
            await self._before_answer(self.heard[-1])
        yield ChatResult("id", [Choice(ChatMessage("assistant", "0.5"), "stop", 1)], 1)

    def note_refusal(self, error):
        pass


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)

    def start(agent, files=None, reward="agent", redact=str):
        source, copy = tmp_path / "source", tmp_path / "run/code/1"
        for name, text in {"ask.py": ASK, "agent.py": SCRIPTED, **(files or {})}.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_text(textwrap.dedent(text).lstrip())
        tables = {"model": {"path": "a/b"}, "train": {"steps": 1}, "agent": agent}
        tables["reward"] = [{"type": reward, **({"pattern": "a"} if reward == "regex" else {})}]
        (source / "recipe.toml").write_text(tomlkit.dumps(tables))
        recipe = recipe_file.load(str(source / "recipe.toml"))
        code.unpack(code.collect([recipe.model_dump()]), recipe.model_dump(), copy)
        return AgentProcesses(recipe, copy, redact=redact)

    return start


async def play(agents, script, model=None, seed=0):
    return await agents.run({"code": script}, seed, model or Model())


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return is_alive(psutil.Process(int(pid)))
    return False


async def test_a_command_gets_its_row_and_seed_and_its_last_line_is_the_reward(start, monkeypatch):
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_API_KEY", "OPENAI_PROXY", "http_proxy"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("AGNO_TELEMETRY", "true")
    script = "print('x' * 5_000_000); print(ask(json.dumps(dict(os.environ))), '\\n' * 200_000)"
    model = Model()
    async with start(COMMAND) as agents:
        assert await play(agents, script, model, seed=2**62) == (0.5, None)
    seen = json.loads(model.heard[0])
    assert seen["RLCTL_SEED"] == str(2**62) and seen["OPENAI_API_BASE"] == seen["OPENAI_BASE_URL"]
    assert (seen["OPENAI_AGENTS_DISABLE_TRACING"], seen["AGNO_TELEMETRY"]) == ("true", "true")
    assert "OPENAI_PROXY" not in seen


async def test_a_script_need_not_read_its_row_and_prints_no_reward_unless_one_is_used(start):
    files = {"run.sh": "#!/bin/sh\npython -m kit.main\necho done", "kit/main.py": "import ask; ask.ask()"}
    async with start({"command": ["./run.sh"]}, files, reward="regex") as agents:
        assert await agents.run({"text": "x" * 2**20}, 0, Model()) == (None, None)


async def test_python_is_the_shells_or_else_rlctls_own(start, tmp_path, monkeypatch):
    (shells := tmp_path / "python").write_text(f'#!/bin/sh\nWHOSE=shell exec {sys.executable} "$@"')
    shells.chmod(0o700)
    agents, model = start(COMMAND), Model()
    for search_path in (tmp_path, tmp_path / "nothing"):
        monkeypatch.setenv("PATH", str(search_path))
        async with agents:
            await play(agents, "ask(os.environ.get('WHOSE', sys.executable))", model)
    assert model.heard[0] == "shell" and Path(model.heard[1]).samefile(sys.executable)


async def test_a_client_made_at_import_reaches_each_episodes_own_model(start):
    agent = """
        import random, numpy
        from kit.llm import client, name

        async def run(seed, row, api_key):
            assert api_key == client.api_key
            text = f"{row['name']} {random.random()} {numpy.random.rand()}"
            reply = client.chat.completions.create(model=name, messages=[{"role": "user", "content": text}])
            return seed + float(reply.choices[0].message.content)
    """
    llm = "import openai\nclient = openai.OpenAI()\nname = client.models.list().data[0].id"
    models = [Model() for _ in range(3)]
    async with start(FUNCTION, {"agent.py": agent, "kit/llm.py": llm}) as agents:
        exits = await asyncio.gather(*(agents.run({"name": n}, n, model) for n, model in enumerate(models)))
    assert exits == [(0.5, None), (1.5, None), (2.5, None)]
    numpy_draws = ["0.5488135039273248", "0.417022004702574", "0.43599490214200376"]
    expected = [[f"{n} {random.Random(n).random()} {numpy_draws[n]}"] for n in range(3)]
    assert [model.heard for model in models] == expected


async def test_forks_share_no_connection_of_the_hosts_and_need_not_read_the_certificates(start):
    agent = """
        import httpx, os, socket, ssl
        from ask import ask

        if not hasattr(httpx, "pooled"):
            url = httpx.URL(os.environ["OPENAI_BASE_URL"])
            httpx.pooled = socket.create_connection((url.host, url.port), 5)
            httpx.Client().close()

        def run():
            ssl.SSLContext.load_verify_locations = None
            httpx.Client().close()
            ask()
            return httpx.pooled.recv(1) == b""
    """
    async with start(FUNCTION, {"agent.py": agent}) as agents:
        assert await agents.run({}, 0, Model()) == (1.0, None)


@pytest.mark.parametrize(
    ("agent", "cases"),
    [
        (
            COMMAND,
            {
                "print(1)": ["never called"],
                "ask(); print('nan')": ["'nan'"],
                "ask(); print(1); print('bye')": ["'bye'"],
                "ask()": ["no reward"],
                "ask(); print(1); sys.exit('out of ideas')": ["status 1", "out of ideas"],
            },
        ),
        (
            FUNCTION,
            {
                "ask(); reward = '1'": ["'1'"],
                "ask()": ["None"],
                "ask(); os._exit(0)": ["status 0"],
                "ask(); os.kill(os.getpid(), signal.SIGTERM)": ["signal 15"],
                "print('a hint', file=sys.stderr); 1 / 0": ["ZeroDivisionError", "source/agent.py", "a hint"],
            },
        ),
    ],
)
async def test_a_failure_is_the_episodes_error(start, agent, cases):
    async with start(agent) as agents:
        for script, named in cases.items():
            reward, error = await play(agents, script)
            assert reward is None
            assert_names(error, *named)


async def test_an_error_is_the_same_in_every_run_and_holds_no_secret(start):
    script = """
print("x" * 100_000, file=sys.stderr)
print(os.environ["OPENAI_API_KEY"], os.environ["OPENAI_BASE_URL"], os.getcwd(), object(), file=sys.stderr)
raise ValueError("hunter2")"""
    agents, errors = start(FUNCTION, redact=lambda text: text.replace("hunter2", "<PASSWORD>")), set()
    for _ in range(2):
        async with agents:
            errors |= {end.error for end in await asyncio.gather(play(agents, script), play(agents, script))}
    (error,) = errors
    assert_names(error, "<PASSWORD>", "<OPENAI_API_KEY>")
    assert "hunter2" not in error and len(error) < 3000


async def test_only_time_without_a_call_counts_and_refused_calls_do_not_restart_it(start):
    async def refuse(_):
        raise ApiError("No more.", code="context_length_exceeded")

    retrying = "while True:\n try: ask()\n except OSError: time.sleep(0.05)"
    async with start(FUNCTION | {"timeout_seconds": 1.5}) as agents:
        waiting, hung, refused_ = await asyncio.gather(
            play(agents, "reward = float(ask())", Model(lambda _: asyncio.sleep(2))),
            play(
                agents,
                LEAVE_CHILD + "ask(child.pid); print('stuck', file=sys.stderr); child.wait()",
                m := Model(),
            ),
            play(agents, retrying, Model(refuse)),
        )
    assert waiting == (0.5, None) and not is_running(m.heard[0])
    assert_names(hung.error, "agent.timeout_seconds", "stuck")
    assert_names(refused_.error, "agent.timeout_seconds", "No more.", "data.max_prompt_tokens")


async def test_no_process_outlives_its_episode_however_the_episode_ends(start):
    script = LEAVE_CHILD + "reward = float(ask(f'{os.getppid()} {os.getpid()} {child.pid}'))"

    async def cancel(_):
        episode.cancel()
        await asyncio.Event().wait()

    def kill(index):
        async def kill(pids):
            psutil.Process(int(pids.split()[index])).kill()
            await asyncio.Event().wait()

        return kill

    ends = {None: None, cancel: asyncio.CancelledError, kill(0): AgentKilled, kill(1): AgentKilled}
    async with start(FUNCTION) as agents:
        for end, raised in ends.items():
            episode = asyncio.create_task(play(agents, script, model := Model(end)))
            with pytest.raises(raised) if raised else contextlib.nullcontext():
                await episode
            assert not any(map(is_running, model.heard[0].split()[1:]))


async def test_episodes_go_on_when_their_host_is_killed(start):
    async def kill_host(supervisor):
        psutil.Process(int(supervisor)).parent().kill()

    async with start(FUNCTION) as agents:
        for model in (Model(kill_host), Model()):
            assert await play(agents, "reward = float(ask(os.getppid()))", model) == (0.5, None)


async def test_no_episode_sees_what_another_wrote_and_the_runs_copy_stays_as_it_was(start, tmp_path):
    script = """
ask([open("notes/prompt.txt").read(), sorted(set(os.listdir()) - {"__pycache__"})])
open("notes/prompt.txt", "a").write("more"); os.remove("ask.py"); os.makedirs("new/deep"); reward = 1"""
    agents, model = start(FUNCTION, {"notes/prompt.txt": "Hello"}), Model()
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "run/code/1").rglob("*")}
    async with agents:
        await asyncio.gather(play(agents, script, model), play(agents, script, model))
        await play(agents, script, model)
    assert model.heard == [str(["Hello", ["agent.py", "ask.py", "notes", "recipe.toml"]])] * 3
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "run/code").glob("*/**/*")} == before


@pytest.mark.parametrize(("max_processes", "memory", "most"), [(2, 2**40, 2), (8, 0, 1)])
async def test_max_processes_and_free_memory_limit_the_agents_that_run(
    start, monkeypatch, max_processes, memory, most
):
    monkeypatch.setattr(admission, "available_memory_bytes", lambda: memory)
    enough, counts = asyncio.Barrier(most), []

    async def count(supervisor):
        await enough.wait()
        host = psutil.Process(int(supervisor)).parent()
        counts.append(sum(bool(child.children()) for child in host.children()))
        await enough.wait()

    async with start(FUNCTION | {"max_processes": max_processes}) as agents:
        await asyncio.gather(*(play(agents, "ask(os.getppid())", Model(count)) for _ in range(4)))
    assert counts == [most] * 4


@pytest.mark.parametrize(
    ("agent", "text", "named"),
    [
        ({"command": ["python agent.py"]}, "", ["'python agent.py'"]),
        ({"command": ["./absent.sh"]}, "", ["absent.sh"]),
        (FUNCTION, "def main(): ...", ["'run'", "main"]),
        (FUNCTION, "def run(row, task, limit=1): ...", ["'task'", "base_url"]),
    ],
)
async def test_an_agent_that_cannot_be_started_is_refused(start, agent, text, named):
    with refused("agent", *named):
        async with start(agent, {"agent.py": text}):
            pass
