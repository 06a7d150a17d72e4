"""Times TRL's GRPO, which samples with transformers' `generate`, in a process of its own."""

import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks import models
from benchmarks.harness import word_tokenizer
from benchmarks.hooks import random_weights
from benchmarks.workloads import REWARD, Workload


def import_trl() -> None:
    from trl import GRPOTrainer  # noqa: F401


def new_process() -> ProcessPoolExecutor:
    # TRL reports each trainer that is made to the hub.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def timed_steps(
    model: Any, reward: Any, rows: list[dict[str, Any]], tokenizer: Any = None, **settings: Any
) -> list[dict[str, float]]:
    """Train, and return what TRL logs of each step, with its `time/step`. `settings` are GRPOConfig's."""
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Stopwatch(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    times: list[float] = []
    config = GRPOConfig(
        shuffle_dataset=False,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    trainer = GRPOTrainer(
        model, reward, config, Dataset.from_list(rows), processing_class=tokenizer, callbacks=[Stopwatch()]
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return [
        logged | {"time/step": end - start}
        for (start, end), logged in zip(pairwise(times), trainer.state.log_history, strict=False)
    ]


def run_workload(workload: Workload, folder: Path) -> list[dict[str, float]]:
    """Train on the weights, prompts and reward in a workload's folder.

    The settings favour TRL: bfloat16 weights with no float32 masters, no gradient checkpointing, no
    load-balancing loss, and no cuDNN attention, which makes a new plan for each length.
    """
    from transformers import AutoModelForCausalLM

    on_gpu = torch.cuda.is_available()
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = models.meta_model(workload.model).config
    with torch.device("cuda" if on_gpu else "cpu"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
        for name, parameter in model.named_parameters():
            parameter.copy_(random_weights.draw(folder / "model/model.safetensors", name))
    reward_module: dict[str, Any] = {}
    exec(REWARD, reward_module)

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [reward_module["compute_score"]("", completion, None, {}) for completion in completions]

    completions = workload.prompts * workload.samples
    is_roomy = on_gpu and torch.cuda.get_device_properties(0).total_memory > 100 * 2**30
    micro_batch = min(completions, 32 if is_roomy else 16)
    steps = timed_steps(
        model,
        reward,
        [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()],
        word_tokenizer(models.words(workload.model), eos_token="w0", pad_token="w0"),
        output_dir=str(folder / "trl"),
        max_steps=workload.steps,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=completions // micro_batch,
        num_generations=workload.samples,
        max_completion_length=workload.completion_tokens,
        generation_kwargs={"suppress_tokens": [0]},
        router_aux_loss_coef=0.0,
        use_cpu=not on_gpu,
        bf16=on_gpu,
    )
    peak = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0.0
    return [step | {"memory/peak_gib": peak} for step in steps]
