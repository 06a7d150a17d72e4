"""The commands whose runs under TRL are recorded, and the model and the files that both trainers get."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import EOS, make_model

HERE = Path(__file__).parent
GROUP = 4
_TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_SHARED = """
    --model_name_or_path model --use_cpu --bf16 false --learning_rate 1e-2 --adam_epsilon 1e-5
    --save_strategy no --logging_steps 1
"""
_SAMPLING = f"""
    {_SHARED} --reward_funcs my_rewards.letters my_rewards.length --reward_weights 2 0.5
    --num_generations {GROUP} --per_device_train_batch_size 4 --gradient_accumulation_steps 4
    --max_completion_length 10 --shuffle_dataset false --num_iterations 2 --beta 0.1
"""
_SUPERVISED = (
    f"{_SHARED} --per_device_train_batch_size 2 --gradient_accumulation_steps 4 --num_train_epochs 2"
)
CASES = {
    "grpo": f"grpo {_SAMPLING} --dataset_name chats --loss_type grpo --max_steps 4 --max_grad_norm 0.1",
    "dapo": f"""
        grpo {_SAMPLING} --dataset_name chats --mask_truncated_completions --epsilon 0.05 --epsilon_high 0.1
        --max_steps 4 --lr_scheduler_type cosine --warmup_steps 0.25""",
    "dr_grpo": f"""
        grpo {_SAMPLING} --dataset_name texts --loss_type dr_grpo --scale_rewards none --temperature 0.8
        --use_bias_correction_kl false --mask_truncated_completions --delta 1.3 --max_steps 4""",
    "gspo": f"""
        grpo {_SAMPLING} --dataset_name chats --loss_type grpo --importance_sampling_level sequence
        --scale_rewards batch --epsilon 0.03 --mask_truncated_completions --max_steps 2""",
    "cispo": f"grpo {_SAMPLING} --dataset_name chats --loss_type cispo --epsilon_high 1.1 --max_steps 2",
    "rloo": f"rloo {_SAMPLING} --dataset_name chats --mask_truncated_completions --max_steps 4",
    "sft": f"sft {_SUPERVISED} --dataset_name examples",
    "dpo": f"dpo {_SUPERVISED} --dataset_name pairs --beta 0.3",
}

# Pairs of a completion and its row's solution, and lengths in tokens, for TRL's built-in rewards.
ANSWERS = [
    (r"So it is \boxed{\frac{1}{2}}", "0.5"),
    (r"\boxed{3}", "4"),
    ("4", "4"),
    ("The final answer is $4$.", "4"),
    (r"\boxed{12 \text{ cm}}", "12"),
    (r"\boxed{4}", "no number"),
    (r"<think>\boxed{3}</think> \boxed{x + 1}", "$1 + x$"),
    (r"<think>\boxed{3}</think> No idea.", "3"),
    (r"<think>\boxed{3}", "3"),
    ("<think>\n<think></think>\n", "no number"),
    (" <think></think>", "1"),
]
LENGTHS = [1, 1024, 1025, 1152, 1280, 1281]


def write_files(folder):
    """Write the model, the reward file and the datasets that the commands name."""
    _write_model(folder / "model")
    shutil.copy(HERE / "my_rewards.py", folder)
    tasks = ["letters", "any", "length", "odd"] * 2
    texts = [{"prompt": f"Say {'a' * n}", "task": task, "target": 1 + n % 3} for n, task in enumerate(tasks)]
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in texts]

    def answered(row, **answers):
        turns = {name: [{"role": "assistant", "content": text}] for name, text in answers.items()}
        return {"prompt": row["prompt"], **turns}

    datasets = {
        "texts": texts,
        "chats": chats,
        "examples": [answered(row, completion="ab" * row["target"]) for row in chats],
        "pairs": [answered(row, chosen="a" * row["target"], rejected="no") for row in chats],
    }
    for name, rows in datasets.items():
        (folder / name).mkdir()
        (folder / name / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def _write_model(folder):
    """The weights come from a stable bit generator, so that no library's initialization changes them."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    make_model(folder, "qwen3", _TEMPLATE, stops=0, num_hidden_layers=1, head_dim=8, **sizes)
    weights = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        bits = np.random.Philox(key=zlib.crc32(name.encode())).random_raw(tensor.numel()) >> np.uint64(40)
        noise = torch.tensor(bits / 2**24 - 0.5, dtype=torch.float32).view(tensor.shape)
        weights[name] = 0.6 * noise + (1 if tensor.dim() == 1 else 0)
    embeddings = weights["model.embed_tokens.weight"]
    embeddings[:, 0] = 1  # all tokens share a direction, which makes the stop token likely
    embeddings[EOS, 0] = 2.6
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def flat(gradients):
    return torch.cat([gradients[name].detach().flatten() for name in sorted(gradients)])
