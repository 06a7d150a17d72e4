"""Large models on one GPU, with random weights. Without a GPU, tiny ones stand in.

python -m benchmarks.large [lora] [experts] [KEY=VALUE ...]

lora: Qwen3-8B's architecture takes three LoRA steps of 64 completions of 1,024 tokens. It writes 16 GB to
TMPDIR.
experts: a small MoE model takes three steps with everything offloaded, and again with nothing.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import gap_line, rlctl, submit, word_tokenizer, workspace
from benchmarks.workloads import HEAD_DIM, Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_FILES = 16
_EVERYTHING = 'train.offload=["parameters", "optimizer", "activations"]'


@dataclass(frozen=True)
class Large(Workload):
    model_type: str = "qwen3"
    sizes: dict[str, int] = field(default_factory=dict)

    def make_model(self, folder: Path) -> int:
        """Write the model a few files at a time, so that it is never all in memory."""
        config = AutoConfig.for_model(
            self.model_type,
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=3 * self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.heads // 4,
            head_dim=HEAD_DIM,
            tie_word_embeddings=False,
            eos_token_id=None,
            **self.sizes,
        )
        config.save_pretrained(folder)
        with torch.device("meta"):
            shapes = {
                name: parameter.shape
                for name, parameter in AutoModelForCausalLM.from_config(config).named_parameters()
            }
        weight_map = {name: f"model-{index % _FILES:05}.safetensors" for index, name in enumerate(shapes)}
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": weight_map})
        )

        def write(seed: int, file: str) -> None:
            chance, tensors = torch.Generator(DEVICE).manual_seed(seed), {}
            for name in (name for name in shapes if weight_map[name] == file):
                values = torch.ones(shapes[name], dtype=torch.bfloat16, device=DEVICE)
                tensors[name] = (
                    values.normal_(0, 0.02, generator=chance) if values.dim() > 1 else values
                ).cpu()
            save_file(tensors, folder / file, {"format": "pt"})

        with ThreadPoolExecutor(4) as pool:
            written = pool.map(write, range(_FILES), sorted(set(weight_map.values())))
            word_tokenizer(self.words).save_pretrained(folder)
            list(written)
        torch.cuda.empty_cache()
        return sum(shape.numel() for shape in shapes.values())


LORA = Large(
    hidden=4096,
    layers=36,
    heads=32,
    prompts=8,
    steps=3,
    # Micro-batches of four completions leave half of an H100 to the other workload.
    settings="lora.rank = 16\ntrain.lr = 1e-4\ntrain.micro_batch_tokens = 4352\n"
    'resources.cpus = 2\ncheckpoint.save = "off"',
)
EXPERTS = Large(
    model_type="qwen3_moe",
    sizes={"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512},
    layers=4,
    heads=8,
    vocabulary=32_000,
    prompts=4,
    completion_tokens=64,
    steps=3,
    settings="train.lr = 1e-5\ntrain.micro_batch_tokens = 2048\ntrain.deterministic = true\n"
    'resources.cpus = 2\ncheckpoint.save = "off"',
)


def run(title: str, folder: Path, recipe: str, overrides: list[str]) -> list[dict[str, Any]]:
    start = time.monotonic()
    steps = submit(folder, recipe, overrides)
    print(f"{title}: {time.monotonic() - start:.0f} s from submit to the end")
    for part in ("step", "sample", "train"):
        print(f"  {part:<7}{', '.join(format(step[f'time/{part}'], '.2f') for step in steps)} s")
    print(f"  peak memory: {max(step['memory/peak_gib'] for step in steps):.2f} GiB")
    print(f"  gradient norms: {', '.join(format(step['grad_norm'], '.4g') for step in steps)}")
    print(f"  {gap_line(steps)}", flush=True)
    return steps


def main() -> None:
    workloads = {"lora": LORA, "experts": EXPERTS}
    overrides = [word for word in sys.argv[1:] if "=" in word]
    names = [word for word in sys.argv[1:] if "=" not in word] or list(workloads)
    if set(names) - set(workloads):
        sys.exit(f"The workloads are {', '.join(workloads)}.")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU, with tiny models")
    with workspace() as root, ThreadPoolExecutor(1) as pool:
        daemon = pool.submit(rlctl, "daemon", "start", *["--cpus=4"] * (DEVICE == "cuda"))
        for name in names:
            workload, start = workloads[name], time.monotonic()
            if DEVICE == "cpu":
                tiny = {
                    "hidden": 64,
                    "layers": 2,
                    "heads": 4,
                    "vocabulary": 512,
                    "prompts": 2,
                    "completion_tokens": 16,
                }
                workload = replace(workload, **tiny)
            (folder := root / name).mkdir()
            recipe, parameters = workload.make(folder)
            print(
                f"{name}: {parameters:,} parameters, written in {time.monotonic() - start:.0f} s", flush=True
            )
            daemon.result()
            if name == "lora":
                run("LoRA", folder, recipe, overrides)
                continue
            offloaded = run("all offloaded", folder, recipe, [*overrides, _EVERYTHING])
            resident = run("nothing offloaded", folder, recipe, overrides)
            for metric in ("loss", "grad_norm", "reward/mean"):
                gaps = (
                    abs(step[metric] - other[metric]) for step, other in zip(offloaded, resident, strict=True)
                )
                print(f"  {metric} differs by {', '.join(format(gap, '.3g') for gap in gaps)}")


if __name__ == "__main__":
    main()
