"""Learning, with no download: a small Qwen3 is taught sums in part, and GRPO is to finish the job.

Supervised training stops once the model samples the right answer to about a third of the held-out sums.
It uses a GPU where there is one.

    python -m benchmarks.learning [KEY=VALUE ...]
"""

import random
import sys
from pathlib import Path

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from benchmarks.harness import gap_line, submit, word_tokenizer, workspace, write_rows

WORDS = [*"0123456789+=", "end"]
TAUGHT_ENOUGH = 0.3
RECIPE = """
model.path = "model"
data = { train = "train.jsonl", eval = "eval.jsonl" }
rollout = { prompts_per_step = 64, samples_per_prompt = 8, max_response_tokens = 6 }
reward = [{ type = "exact", finished_only = true }]
train = { steps = 120, lr = 2e-4, warmup_steps = 5, schedule = "cosine" }
eval = { every_steps = 20, samples_per_prompt = 4 }
checkpoint.every_steps = 1000
"""


def sums() -> list[dict[str, str]]:
    """Every sum of two numbers under 100, digit by digit, in a fixed random order."""
    pairs = [(a, b) for a in range(100) for b in range(100)]
    random.Random(0).shuffle(pairs)
    return [{"prompt": " ".join(f"{a:02}+{b:02}="), "answer": " ".join(f"{a + b:03}")} for a, b in pairs]


def teach_in_part(folder: Path, train: list[dict[str, str]], held_out: list[dict[str, str]]) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def encode(rows: list[dict[str, str]]) -> torch.Tensor:
        texts = (f"{row['prompt']} {row['answer']} end" for row in rows)
        return torch.tensor([[WORDS.index(word) for word in text.split()] for text in texts], device=device)

    def answer_logprobs(tokens: torch.Tensor) -> torch.Tensor:
        logprobs = model(tokens[:, :-1]).logits[:, -4:].log_softmax(-1)
        return logprobs.gather(2, tokens[:, -4:, None]).sum((1, 2))

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = Qwen3ForCausalLM(Qwen3Config(vocab_size=len(WORDS), **sizes, **heads)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    train_tokens, eval_tokens = encode(train), encode(held_out)
    for step in range(1, 10_001):
        optimizer.zero_grad()
        answer_logprobs(train_tokens[torch.randint(len(train_tokens), (128,))]).mean().neg().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        with torch.no_grad():
            if step % 5 == 0 and answer_logprobs(eval_tokens).exp().mean() >= TAUGHT_ENOUGH:
                break
    print(f"taught for {step} supervised steps on {device}")
    model.save_pretrained(folder)
    word_tokenizer(WORDS, eos_token="end").save_pretrained(folder)


def main() -> None:
    rows = sums()
    held_out, train = rows[:500], rows[500:]
    with workspace() as folder:
        teach_in_part(folder / "model", train, held_out)
        write_rows(folder / "train.jsonl", train)
        write_rows(folder / "eval.jsonl", held_out)
        steps = submit(folder, RECIPE, sys.argv[1:])
    print("step  held-out reward  pass@4")
    for step in steps:
        if "eval/reward" in step:
            print(f"{step['step']:4}  {step['eval/reward']:15.3f}  {step['eval/pass@4']:6.3f}")
    print(gap_line(steps))


if __name__ == "__main__":
    main()
