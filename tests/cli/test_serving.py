"""`rlctl serve` and `rlctl chat`, through the real command line, daemon and OpenAI client."""

import contextlib
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import peft
import psutil
import pytest
import torch
import transformers

from tests.support.cli import pid_of, until
from tests.support.models import EOS, load_plain, make_model, make_tokenizer
from tests.support.recipes import write_recipe

pytestmark = pytest.mark.daemon
QUESTION = [{"role": "user", "content": "3 and"}]


@contextlib.contextmanager
def serving(rlctl, *arguments, **options):
    """Yield the command's process, its run's id and a client."""
    with rlctl.start("serve", *arguments, "--json", **options) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            endpoint = json.loads(line)
            assert list(endpoint) == ["base_url", "api_key", "model"]
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(
                base_url=endpoint["base_url"], api_key=endpoint["api_key"], http_client=direct, max_retries=0
            ) as client:
                assert [model.id for model in client.models.list()] == [endpoint["model"]]
                yield process, rlctl.json("ls")[0]["id"], client
        finally:
            process.kill()


def answer(client, **options):
    completion = client.chat.completions.create(model="any", messages=QUESTION, **options)
    return completion.choices[0].message.content


def greedy(folder, max_tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    model = load_plain(folder)
    tokens = model.generate(**prompt, do_sample=False, max_new_tokens=max_tokens)[0].tolist()
    new = tokens[prompt["input_ids"].shape[1] :]
    return tokenizer.decode([token for token in new if token not in model.generation_config.eos_token_id])


def files_with(text, *folders):
    paths = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in paths if text.encode() in path.read_bytes()]


def test_a_checkpoint_is_served_under_a_private_key_across_a_restart(rlctl, finished, model, tmp_path):
    rlctl("export", finished.id, tmp_path / "export")
    expected = greedy(tmp_path / "export", 64)
    assert expected != greedy(model, 64)
    key = "key-of-the-served-letters"
    with serving(rlctl, finished.id, env={"RLCTL_API_KEY": key}) as (process, run, client):
        assert client.api_key == key
        assert answer(client, temperature=0, max_tokens=64) == expected
        assert answer(client, top_p=1e-6, max_tokens=64) == expected
        stream = client.chat.completions.create(
            model="any", messages=QUESTION, temperature=0, max_tokens=64, stream=True
        )
        pieces = [piece for chunk in stream if (piece := chunk.choices[0].delta.content)]
        assert "".join(pieces) == expected
        assert len(pieces) > 1
        with pytest.raises(openai.AuthenticationError):
            answer(client.with_options(api_key="another"))

        with ThreadPoolExecutor(8) as threads:
            seeds = [1, 1, 2, 3, *[None] * 4]
            texts = list(threads.map(lambda seed: answer(client, seed=seed, temperature=2), seeds))
        assert texts[0] == texts[1]
        assert len(set(texts[1:4])) > 1
        assert len(set(texts[4:])) > 1

        # The run's sequences had a few dozen tokens, and the model has 512 positions.
        long = [{"role": "user", "content": "a" * 450}]
        assert client.chat.completions.create(model="any", messages=long).usage.prompt_tokens > 450
        with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
            client.chat.completions.create(model="any", messages=long * 2)

        os.kill(pid_of(rlctl.show(run), "driver"), signal.SIGKILL)
        rlctl.reach(run, state="running", attempts=2)
        assert answer(client, seed=1, temperature=2) == texts[0]

        (stored,) = files_with(key, rlctl.home.root)
        assert stat.S_IMODE(stored.stat().st_mode) == 0o600
        for other in rlctl.processes():
            with contextlib.suppress(psutil.Error):
                assert key not in " ".join(other.cmdline())

        process.terminate()
        assert process.wait(60) == 0
        assert process.stdout.read() == ""
    assert not stored.parent.exists()
    assert run not in [shown["id"] for shown in rlctl.json("ls")]


def test_a_served_adapter_holds_its_cores_until_its_command_is_killed(rlctl, model, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(load_plain(model), config)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(shutil.copytree(model, tmp_path / "merged"))
    expected = greedy(tmp_path / "merged", 8)
    assert expected != greedy(model, 8)
    with serving(rlctl, tmp_path / "adapter") as (process, run, client):
        assert answer(client, temperature=0, max_tokens=8) == expected
        waiting = rlctl.queue(write_recipe(tmp_path, model))
        assert until(lambda: rlctl.show(waiting)["reason"]).startswith("waiting for")
        rlctl.refuses("export", f"{run}@0", tmp_path / "export", at=run, naming=["serves"])
        process.kill()
        folder = rlctl.reach(run, state="cancelled")["dir"]
        until(lambda: rlctl.show(waiting)["attempts"])
        with pytest.raises(openai.APIConnectionError):
            answer(client)
        assert files_with(client.api_key, folder) == []


def make_scripted_model(folder, replies):
    """A model that answers by the first character of the tool's result, or else of the first message."""
    template = (
        "{% for message in messages %}[{{ message.role }}]{{ message.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]"
        "{{ messages[-1].content | replace('<tool_response>', '') | trim | first "
        "if messages | length > 2 else messages[0].content | first }}{% endif %}"
    )
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens(list(replies.values()))
    make_model(folder, "llama", vocab_size=len(tokenizer), stops=0, max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    network = load_plain(folder)
    pairs = [tokenizer.convert_tokens_to_ids(list(pair)) for pair in replies.items()]
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            parameter.fill_(1 if "norm" in name else 0)
        for feature, (token, following) in enumerate([*pairs, *((reply, EOS) for _, reply in pairs)]):
            network.model.embed_tokens.weight[token, feature] = 1
            network.lm_head.weight[following, feature] = 10
    network.save_pretrained(folder)
    return folder


def test_a_piped_chat_has_the_runs_system_message_and_tools(rlctl, tmp_path):
    call = '<tool_call>{"name": "multiply", "arguments": {"a": 6, "b": 7}}</tool_call>'
    model = make_scripted_model(tmp_path / "model", {"S": call, "4": "[bold]It is\x1b[2J done."})
    code = """
        def multiply(a: int, b: int) -> int:
            return a * b
    """
    (tmp_path / "tools.py").write_text(textwrap.dedent(code))
    tool = {"type": "python", "path": "tools.py", "function": "multiply"}
    run = rlctl.queue(write_recipe(tmp_path, model, tool=[tool], data={"system": "Solve it."}))
    rlctl("cancel", run)
    (tmp_path / "tools.py").unlink()

    with rlctl.start("chat", f"{run}@0", stdin=subprocess.PIPE) as process:
        out, err = process.communicate(f"{'long ' * 500}\nWhat?\n/clear\nAgain?\n", timeout=300)
    assert out == "[bold]It is\\x1b[2J done.\n" * 2, err
    assert err.count('call: multiply {"a": 6, "b": 7}\nresult: 42\n') == 2
    assert "too long" in err
    assert process.returncode == 1


def test_what_cannot_be_served_is_refused_and_leaves_no_run(rlctl, finished, model, tmp_path):
    before = set(rlctl.home.runs.iterdir())
    rlctl.refuses("serve", "no-such-run", at="no-such-run")
    rlctl.refuses("chat", f"{finished.id}@3", at=finished.id, naming=["3"])
    rlctl.refuses("serve", model, "--set=train.lr=1", at="train.lr")
    rlctl.refuses("serve", finished.id, f"--set=model.path={model}", at="model.path")
    rlctl.refuses("serve", model, "--context-tokens=513", at="--context-tokens", naming=["512"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        rlctl.refuses("serve", model, f"--port={port}", at="--port", naming=[str(port)])
    assert set(rlctl.home.runs.iterdir()) == before
