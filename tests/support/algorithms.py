"""A small recipe for each algorithm, with all the state that it can have."""

from tests.support.pure_rewards import pure
from tests.support.recipes import write_recipe

FEEDBACK_REWARD = pure("""
    import zlib

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        number = zlib.crc32(solution_str.encode())
        return {"score": number % 100 / 100, "feedback": f"{{prompt}} not {number % 7}" * (number % 3 > 0)}
""")
ROWS = [
    {
        "question": f"{n}" + " and" * (n * 5 % 17),
        "answer": str(n),
        "chosen": "yes " * (n + 1),
        "rejected": "no" * (7 - n),
        "data_source": "ab"[n % 2],
    }
    for n in range(6)
]
NO_ROLLOUT = dict.fromkeys(("prompts_per_step", "samples_per_prompt", "max_response_tokens"))


def tables_of(name, model_of):
    teachers = [{"path": str(model_of("llama")), "key": "a"}, {"path": str(model_of("gpt2")), "key": "b"}]
    steps, batches = {"steps": 3, "updates_per_step": 2}, {"steps": 3, "batch_size": 3}
    rounds = {"type": "rft", "rounds": 2, "outcome_threshold": 0.5, "keep_per_prompt": 1}
    rounds["keep_truncated"] = True  # half of a random model's completions are
    in_rounds = {"steps": None, "batch_size": 3, "schedule": "linear"}
    return {
        "sft": {"algorithm": {"type": "sft"}, "train": batches, "rollout": NO_ROLLOUT, "reward": None},
        "dpo": {"algorithm": {"type": "dpo"}, "train": batches, "rollout": NO_ROLLOUT, "reward": None},
        "rft": {"algorithm": rounds | {"continue_from": "first"}, "train": in_rounds},
        "rft-dpo": {"algorithm": rounds | {"method": "dpo", "continue_from": "best"}, "train": in_rounds},
        "rft-teacher": {"algorithm": rounds, "train": in_rounds, "teacher": teachers},
        "distill": {
            "algorithm": {"type": "distill", "divergence": "jsd"},
            "train": steps,
            "teacher": teachers,
        },
        "distill-k1": {
            "algorithm": {"type": "distill", "divergence": "k1", "task_rewards": True},
            "train": steps,
            "teacher": teachers,
        },
        "sdpo": {"algorithm": {"type": "sdpo", "success_score": 0.8, "teacher_rate": 0.3}, "train": steps},
        "ppo": {"algorithm": {"type": "ppo", "kl_coef": 0.1, "critic_lr": 1e-2}, "train": steps},
    }[name]


def recipe_of(name, folder, model_of, architecture="qwen3", **more):
    tables = {"data": {"eval": "rows.jsonl"}, "checkpoint": {"every_steps": 1}} | tables_of(name, model_of)
    for table, keys in more.items():
        tables[table] = tables.get(table, {}) | keys if isinstance(keys, dict) else keys
    return write_recipe(folder, model_of(architecture), FEEDBACK_REWARD, ROWS, **tables)
