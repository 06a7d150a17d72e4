"""Small recipes, with their data and reward, written to a folder."""

import json
import textwrap

import tomlkit

from tests.support.pure_rewards import pure

VARIED_REWARD = pure("""
    import zlib

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return zlib.crc32(solution_str.encode()) % 100 / 100
""")
SHORT = {"max_response_tokens": 4}
"""The `[rollout]` table for a test in which the length of a completion does not matter."""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def held_out(row):
    """The row with a question mark after its prompt, so that it is not a training row."""
    changed = dict(row)
    for column in {"question", "prompt", "messages"} & row.keys():
        if isinstance(row[column], str):
            changed[column] += "?"
        elif isinstance(row[column], list):
            changed[column] = [
                turn | {"content": f"{turn['content']}?"} if turn.get("role") == "user" else turn
                for turn in row[column]
            ]
    return changed


def write_recipe(folder, model, reward_code=VARIED_REWARD, rows=None, **tables):
    """Tables given by keyword are merged into a recipe that trains in a moment. None removes a key.

    A recipe that would train and evaluate on rows.jsonl evaluates on held-out.jsonl, made by `held_out`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    # Lengths on both sides of a page of the KV cache.
    rows = rows or [{"question": f"{n}" + " and" * (n * 5 % 17), "answer": str(n)} for n in range(6)]
    write_rows(folder / "rows.jsonl", rows)
    (folder / "reward.py").write_text(textwrap.dedent(reward_code))
    recipe = {
        "model": {"path": str(model)},
        "data": {"train": "rows.jsonl"},
        "rollout": {"prompts_per_step": 3, "samples_per_prompt": 4, "max_response_tokens": 12},
        "reward": [{"type": "python", "path": "reward.py"}],
        "train": {"steps": 1, "lr": 1e-3},
        "resources": {"accelerator": "cpu", "reward_processes": 1},
    }
    for name, value in tables.items():
        name = name.rstrip("_")
        if isinstance(value, dict):
            value = {key: inner for key, inner in (recipe.get(name, {}) | value).items() if inner is not None}
        recipe[name] = value
    recipe = {name: value for name, value in recipe.items() if value is not None}
    data = recipe.get("data", {})
    if data.get("train") == data.get("eval") == "rows.jsonl":
        data["eval"] = write_rows(folder / "held-out.jsonl", map(held_out, rows)).name
    path = folder / "recipe.toml"
    path.write_text(tomlkit.dumps(recipe))
    return path
