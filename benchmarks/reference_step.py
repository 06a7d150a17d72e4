"""The time of a GRPO step on one GPU, against the floor that the same GPU allows.

Qwen3-0.6B's architecture with random weights; 32 prompts of 90 to 110 tokens; 8 replies of 1,024 tokens to
each; random rewards, so that no group is skipped; one update; bfloat16 with float32 optimizer state.

    python -m benchmarks.reference_step [KEY=VALUE ...]
"""

import random
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from benchmarks.harness import submit, word_tokenizer, workspace, write_rows

PROMPTS, PROMPT_TOKENS, SAMPLES, REPLY_TOKENS = 32, 100, 8, 1024
LAYERS, HEADS, KEY_HEADS, HEAD_DIM, VOCABULARY = 28, 16, 8, 128, 151_936
RECIPE = f"""
model.path = "model"
data.train = "rows.jsonl"
rollout.prompts_per_step = {PROMPTS}
rollout.samples_per_prompt = {SAMPLES}
rollout.max_response_tokens = {REPLY_TOKENS}
reward = [{{ type = "python", path = "reward.py" }}]
train.steps = 5
checkpoint.every_steps = 4
resources.accelerator = "gpu"
"""
REWARD = """
import zlib

def compute_score(data_source, solution_str, ground_truth, extra_info):
    return zlib.crc32(solution_str.encode()) / 2**32
"""


def make_workload(folder: Path) -> int:
    """Returns the number of parameters. The model has no stop token, so every reply has its full length."""
    config = Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        head_dim=HEAD_DIM,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Qwen3ForCausalLM(config).bfloat16()
    model.save_pretrained(folder / "model")
    words, generator = [f"w{index}" for index in range(VOCABULARY)], random.Random(0)
    word_tokenizer(words).save_pretrained(folder / "model")
    lengths = [PROMPT_TOKENS + generator.randint(-10, 10) for _ in range(4 * PROMPTS)]
    write_rows(folder / "rows.jsonl", ({"prompt": " ".join(generator.choices(words, k=k))} for k in lengths))
    (folder / "reward.py").write_text(REWARD)
    return int(model.num_parameters())


def seconds(work: Callable[[], object]) -> float:
    """The best of many short runs: the floor is what the card can do, before it slows down from heat."""
    times = []
    for _ in range(20):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return min(times)


def measure_card() -> tuple[float, float]:
    """Bytes per second of a large copy, read and written, and FLOP/s of a large bfloat16 product."""
    source = torch.randn(2**30, device="cuda")
    target = torch.empty_like(source)
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    return 2 * source.nbytes / seconds(lambda: target.copy_(source)), 2 * 8192**3 / seconds(
        lambda: left @ right
    )


def floor_work(parameters: int) -> tuple[float, float]:
    """The bytes that decoding must read, and training's arithmetic. A prompt counts once per group."""
    replies = PROMPTS * SAMPLES
    cached_tokens = PROMPTS * PROMPT_TOKENS + replies * REPLY_TOKENS / 2
    read = REPLY_TOKENS * 2 * (parameters + cached_tokens * LAYERS * 2 * KEY_HEADS * HEAD_DIM)
    tokens = PROMPTS * PROMPT_TOKENS + replies * REPLY_TOKENS
    pairs = PROMPTS * PROMPT_TOKENS**2 / 2 + replies * REPLY_TOKENS * (PROMPT_TOKENS + REPLY_TOKENS / 2)
    return read, 6 * parameters * tokens + 12 * pairs * LAYERS * HEADS * HEAD_DIM


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    with workspace() as folder:
        bandwidth, rate = measure_card()
        read, arithmetic = floor_work(make_workload(folder))
        torch.cuda.empty_cache()
        first, *steps, last = submit(folder, RECIPE, sys.argv[1:])
    floors = {"sample": read / bandwidth, "train": arithmetic / rate}
    floors["step"] = sum(floors.values())
    print(
        f"{torch.cuda.get_device_name()}: copy {bandwidth / 1e12:.2f} TB/s, product {rate / 1e12:.0f} TFLOP/s"
    )
    print(f"median of {len(steps)} steps, after a first one of {first['time/step']:.1f} s that compiles")
    for part in ("sample", "reward", "score", "train", "other", "step"):
        spent = median(step[f"time/{part}"] for step in steps)
        against = f"  floor {floors[part]:5.2f} s  {spent / floors[part]:.2f}x" if part in floors else ""
        print(f"  {part:<7}{spent:6.2f} s{against}")
    print(f"a checkpoint holds up the run for {steps[-1].get('time/checkpoint', 0):.2f} s")
    print(f"the step during which it is written takes {last['time/step']:.2f} s")
    print(f"the last checkpoint, which is waited for, takes {last.get('time/checkpoint', 0):.2f} s")
    print(f"reply tokens: {min(step['response_tokens/mean'] for step in steps):.0f}")
    print(f"peak memory: {max(step['memory/peak_gib'] for step in steps):.1f} GiB")
    gap = max(float(step["logprob_gap/max"]) for step in (first, *steps, last))
    tokens = sum(step["logprob_gap/tokens"] for step in (first, *steps, last))
    print(f"largest log-probability gap: {gap} over {tokens:.0f} tokens")


if __name__ == "__main__":
    main()
