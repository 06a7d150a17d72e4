"""`rollout.stop`: a completion ends with the token that completes a stop string."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

from rlctl.engine import devices
from rlctl.engine.inference.stop_strings import StopStrings
from tests.support import local
from tests.support.local import ACCELERATORS, loaded_worker, sample_all
from tests.support.models import EOS, make_model, make_tokenizer
from tests.support.plays import call, call_functions_in_process, environment, function, tool_recipe
from tests.support.recipes import write_recipe
from tests.support.sampling import as_bits, requests, spanning_strings, until_stop

PIECES = ["▁Q", "Q", ":", "▁", "</", "ans", "wer>.", "<|end|>", *(f"<0x{byte:02X}>" for byte in range(256))]


def byte_pieces(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


@pytest.fixture(scope="module")
def stop_strings(tmp_path_factory):
    """Its tokenizer decodes as Llama 2's does: by byte fallback, and without a text's first space."""
    folder = tmp_path_factory.mktemp("pieces")
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(PIECES)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>").save_pretrained(
        folder
    )
    return StopStrings(SimpleNamespace(folder=str(folder), trusted=False))


@pytest.mark.parametrize(
    ("stops", "pieces", "end"),
    [
        (["</answer>"], ["Q", "</", "ans", "wer>.", "Q"], 4),
        (["</answer>"], ["</", "Q", "wer>."], None),
        (["wer", "Q:"], ["Q", ":", "wer>."], 2),
        ([" Q"], ["Q", "Q", ":", ":", "▁Q", ":"], 5),
        ([": "], ["Q", ":", "▁", "Q"], 3),
        (["<|end|>"], ["Q", "<|end|>", "Q"], 2),
        (["答案"], byte_pieces("的答案是"), 9),
        (["\n"], byte_pieces("🙂🙂\n🙂"), 9),
    ],
)
def test_the_end_is_found_however_the_tokens_arrive(stop_strings, stops, pieces, end):
    tokens = [PIECES.index(piece) for piece in pieces]
    for searched in range(end or len(tokens)):
        assert stop_strings.find_end(tuple(stops), tokens[:searched]) is None
        assert stop_strings.find_end(tuple(stops), tokens, searched) == end


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5", "gpt2"])
def test_a_stopped_completion_and_its_next_turn_are_as_without_running_ahead(
    architecture, accelerator, tmp_path, monkeypatch
):
    monkeypatch.setattr(devices.Device, "is_async", True)
    monkeypatch.setattr(devices.Device, "decode_steps", 4)
    model = make_model(tmp_path / "model", architecture, stops=0)
    tables = {"rollout": {"max_response_tokens": 40}, "resources": {"accelerator": accelerator}}
    worker = loaded_worker(local.stage(write_recipe(tmp_path, model, **tables)))
    batch = requests([3, 58], 2, max_tokens=24)
    whole = sample_all(worker, batch)
    stops = spanning_strings(whole[:3])
    stopped = sample_all(worker, [replace(request, stop=stops, may_continue=True) for request in batch])
    assert as_bits(stopped) == [until_stop(completion, stops) for completion in whole]
    assert [completion.finish for completion in stopped] == ["stop"] * 3 + ["length"]

    following = [
        replace(
            request, key=request.key._replace(turn=1), prompt=[*request.prompt, *turn.tokens, 5], max_tokens=4
        )
        for request, turn in zip(batch, stopped, strict=True)
    ]
    continued = sample_all(worker, following)
    worker.inference.generator.release()
    assert as_bits(continued) == as_bits(sample_all(worker, following))
    assert (continued[0].prefilled == 2) == (architecture == "gpt_oss")


def test_the_token_that_completes_the_string_is_trained_on_and_rewards_read_it(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"b.{n}.a" for n in range(2000)])
    model = make_model(tmp_path / "model", stops=0, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    reward = """
        def compute_score(solution_str, **_):
            return solution_str.count("ab") + len(solution_str) / 1000
    """
    recipe = write_recipe(tmp_path, model, reward, rollout={"stop": "ab", "true_on_policy": True})
    result = local.run(recipe)
    samples, metrics = result.samples(1), result.metrics[1]
    assert all(sample.finish == "stop" and int(sample.reward) == 1 for sample in samples)
    completions = [sample.segments[1].tokens for sample in samples]
    assert all("ab" in tokenizer.decode(tokens[-2:]) for tokens in completions)
    assert metrics["trained_tokens"] == sum(map(len, completions)) and metrics["logprob_gap/max"] == 0


@pytest.mark.parametrize("tool", [function("add"), environment(turns=2)], ids=["call", "environment"])
def test_a_turn_that_a_string_ends_is_read_whole_and_the_template_closes_it(tool, tmp_path, monkeypatch):
    call_functions_in_process(monkeypatch)
    phrase = call("add", a=40, b=2) if tool["type"] == "python" else "<move>up</tool_call>"
    template = (
        "{% for message in messages %}[{{ message.role }}]{{ message.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens([" " * spaces + phrase for spaces in range(1, 300)])
    model = make_model(tmp_path / "model", stops=0, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    rollout = {"stop": "</tool_call>", "prompts_per_step": 1}
    result = local.run(tool_recipe(tmp_path, model, [tool], rollout=rollout, episode={"max_turns": 2}))
    for sample in result.samples(1):
        _, turn, observation, _ = (segment.tokens for segment in sample.segments)
        assert tokenizer.decode(turn).endswith(phrase) and observation[0] == EOS
        assert ("42" if tool["type"] == "python" else "." * len(phrase)) in tokenizer.decode(observation)
