"""Data, templates and models, as `check` and `submit` take them in."""

import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from rlctl.engine.data.builtin import BUILTIN
from rlctl.engine.data.prompts import Prompts
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.models import BOS, make_model, make_tokenizer
from tests.support.recipes import write_recipe, write_rows
from tests.support.refusals import assert_names, refused

ASKED = [{"role": "user", "content": "Six times seven?"}]
SHAPES = {
    "gsm8k": ({"question": "Six times seven?", "answer": "6*7=<<6*7=42>>42\n#### 42"}, "question", "answer"),
    "miles": ({"messages": ASKED, "label": "42"}, "messages", "label"),
    "verl": (
        {
            "data_source": "sums",
            "prompt": ASKED,
            "reward_model": {"ground_truth": "42"},
            "extra_info": {"index": 3},
        },
        "prompt",
        "reward_model.ground_truth",
    ),
    "plain": ({"problem": "Six times seven?", "solution": 42}, "problem", "solution"),
}


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def prompts_of(folder):
    return list(Prompts(folder.prompts("train")))


def assert_refused(recipe, place, *values):
    with refused(place, *values) as caught:
        local.stage(recipe)
    assert caught.value.fix


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_other_trainers_rows_are_read_as_they_are(shape, suffix, model, tmp_path):
    row, prompt_key, answer_key = SHAPES[shape]
    (write_rows if suffix == "jsonl" else write_parquet)(tmp_path / f"theirs.{suffix}", [row])
    plan = local.plan_of(
        write_recipe(tmp_path, model, data={"train": f"theirs.{suffix}"}, reward=[{"type": "exact"}])
    )
    assert (plan.prompt_key, plan.answer_key, plan.trial_reward) == (prompt_key, answer_key, 1)
    assert plan.prompt == "<s>[user]Six times seven?[assistant]"


def test_rewards_see_verls_fields_or_else_the_other_columns(model, tmp_path):
    write_rows(tmp_path / "a-verl.jsonl", [SHAPES["verl"][0]])
    write_rows(tmp_path / "b-own.jsonl", [{"question": "q", "answer": "007", "level": 2**70}])
    verl, own = prompts_of(local.stage(write_recipe(tmp_path, model, data={"train": "?-*.jsonl"})))
    assert (verl.row, verl.truth) == (1, ("sums", "42", {"index": 3}))
    assert (own.row, own.truth) == (2, (None, "007", {"level": 2**70}))


def test_only_a_line_feed_ends_a_row(model, tmp_path):
    recipe = write_recipe(tmp_path, model)
    (tmp_path / "rows.jsonl").write_bytes('\ufeff{"prompt": "a\u2028b"}\r\n\r\n{"prompt": "c"}'.encode())
    plan = local.plan_of(recipe)
    assert (plan.rows, plan.prompt) == (2, "<s>[user]a\u2028b[assistant]")


def test_the_template_gets_the_system_message_and_keywords_and_there_is_one_bos(model, tmp_path):
    rows = [{"prompt": ASKED}, {"prompt": [{"role": "system", "content": "Own."}, *ASKED]}]
    data = {"system": "Be brief.", "template_kwargs": {"think": True, "thnik": True}}
    folder = local.stage(write_recipe(tmp_path, model, rows=rows, data=data))
    assert [make_tokenizer().decode(prompt.tokens) for prompt in prompts_of(folder)] == [
        "<s>[system]Be brief.[user]Six times seven?[assistant]<think>",
        "<s>[system]Own.[user]Six times seven?[assistant]<think>",
    ]
    assert prompts_of(folder)[0].tokens.count(BOS) == 1
    unread, unanswered = Plan.read(folder.plan).notes
    assert_names(unread, "data.template_kwargs", "thnik")
    assert "think" not in unread
    assert_names(unanswered, "ground_truth", "data.answer_key")


def test_a_base_model_gets_plain_text_or_a_template_from_a_file(model, tmp_path):
    base = make_model(tmp_path / "base", template=None)
    recipe = write_recipe(tmp_path, base, rows=[{"prompt": ASKED}], data={"system": "Sums."})
    plan = local.plan_of(recipe)
    assert plan.prompt == "<s>Sums.\nSix times seven?"
    assert_names(plan.notes[0], "chat template")
    assert local.plan_of(recipe, f"model.path={model}", "data.chat_template=none").prompt == plan.prompt
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }} Q: {{ messages[-1].content }} A:")
    assert (
        local.plan_of(recipe, f"data.chat_template={tmp_path}/own.jinja").prompt
        == "Sums. Q: Six times seven? A:"
    )


def test_a_tool_that_is_not_in_a_list_is_refused(model, tmp_path):
    recipe = write_recipe(tmp_path, model, rows=[{"prompt": "q", "tools": {"name": "add"}}])
    assert_refused(recipe, "line 1", "'tools'", "object")


def test_each_rows_tools_load_as_written_from_parquet(model, tmp_path):
    tools = [
        [{"name": "add", "parameters": {"a": "int"}}],
        [{"name": "look", "parameters": {"query": "str"}}],
    ]
    write_parquet(tmp_path / "tools.parquet", [{"prompt": "q", "tools": entry} for entry in tools])
    prompts = prompts_of(local.stage(write_recipe(tmp_path, model, data={"train": "tools.parquet"})))
    assert [make_tokenizer().decode(prompt.tokens) for prompt in prompts] == [
        f"<s>{json.dumps(entry)}[user]q[assistant]" for entry in tools
    ]


def test_long_and_rejected_rows_are_dropped_and_counted_by_place(model, tmp_path):
    rows = [{"prompt": "forbidden" if n % 4 == 1 else "x" * (83 if n == 6 else 82)} for n in range(40)]
    folder = local.stage(write_recipe(tmp_path, model, rows=rows, data={"max_prompt_tokens": 100}))
    plan = Plan.read(folder.plan)
    rejected, long = plan.dropped
    assert (plan.rows, rejected.count, long.count) == (29, 10, 1)
    assert "a forbidden word" in rejected.reason
    assert long.places == [f"{tmp_path}/rows.jsonl, line 7"]
    assert [(prompt.row, len(prompt.tokens)) for prompt in prompts_of(folder)[:5]] == [
        (n, 100) for n in (1, 3, 4, 5, 8)
    ]


def test_a_template_that_rejects_every_row_is_refused(model, tmp_path):
    recipe = write_recipe(tmp_path, model, rows=[{"prompt": "forbidden"}] * 40)
    assert_refused(recipe, "data.train", 40, "a forbidden word")


BROKEN_ROWS = {
    "a list": (b"[1, 2]", ["JSON object"]),
    "two encodings": (b'{"question": "caf\xe9 caf\xc3\xa9", "answer": "1"}', ["UTF-8", "0xE9"]),
    "no prompt": (b'{"answer": "1"}', ["'question'", "missing", "data.prompt_key"]),
    "a number as prompt": (b'{"question": 5, "answer": "1"}', ["'question'", "list", "data.prompt_key"]),
    "no role": (b'{"question": [{"from": "human"}], "answer": "1"}', ["'question'", "'role'"]),
    "the answer in the prompt": (
        b'{"question": [{"role": "assistant", "content": "1"}], "answer": "1"}',
        ["'question'", "assistant"],
    ),
    "half a character": (b'{"question": "\\ud83d", "answer": "1"}', ["surrogate"]),
    "null as answer": (b'{"question": "q", "answer": null}', ["'answer'", "None"]),
    "NaN as answer": (b'{"question": "q", "answer": NaN}', ["'answer'", "nan"]),
    "a list as answer": (b'{"question": "q", "answer": ["1", "2"]}', ["'answer'", "['1', '2']"]),
    "too long": (b" " * 2**24 + b"{}", ["16 MiB"]),
    "too deep": (b"[" * 100_000, ["valid JSON"]),
}


@pytest.mark.parametrize("fault", BROKEN_ROWS)
def test_a_broken_row_is_refused_by_its_line(fault, model, tmp_path):
    line, values = BROKEN_ROWS[fault]
    recipe = write_recipe(tmp_path, model, reward=[{"type": "exact"}])
    with (tmp_path / "rows.jsonl").open("ab") as file:
        file.write(line + b"\n")
    assert_refused(recipe, "rows.jsonl, line 7", *values)


@pytest.mark.parametrize(
    ("name", "content", "values"),
    [
        ("empty.jsonl", "\n", ["data.train"]),
        ("odd.jsonl", '{"frage": "q"}', ["data.prompt_key", "frage"]),
        ("unanswered.jsonl", '{"question": "q"}', ["data.answer_key"]),
        ("torn.parquet", "PAR1", ["Parquet"]),
        ("rows.xls", "question\nq", [".jsonl", ".xlsx"]),
    ],
)
def test_an_unusable_file_is_refused(name, content, values, model, tmp_path):
    (tmp_path / name).write_text(content)
    recipe = write_recipe(tmp_path, model, data={"train": name}, reward=[{"type": "exact"}])
    assert_refused(recipe, name, *values)


@pytest.mark.parametrize(
    ("lost", "named"),
    [("config.json", "config.json"), ("tokenizer*", "tokenizer"), ("model.*", "safetensors")],
)
def test_a_model_with_a_file_missing_is_refused(lost, named, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    assert_refused(write_recipe(tmp_path, folder), "model.path", folder, named)


def test_weights_that_a_model_lacks_are_never_filled_with_noise(model_of, tmp_path):
    config = shutil.copytree(model_of("qwen3_moe"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attention_bias": True}))
    assert_refused(write_recipe(tmp_path, config.parent), "model.path", "q_proj.bias", [192])


@pytest.mark.parametrize(
    ("change", "place", "values"),
    [
        ({"tie_word_embeddings": False}, "model.path", ["lm_head.weight", [258, 48]]),
        ({"intermediate_size": 101}, "model.path", [[101, 48], [100, 48]]),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "model.path", ["quantised"]),
        ({"intermediate_size": 10**11}, "resources", ["CPU"]),
    ],
)
def test_a_model_that_does_not_match_its_weights_or_fit_the_machine_is_refused(
    change, place, values, model, tmp_path
):
    config = shutil.copytree(model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert_refused(write_recipe(tmp_path, config.parent), place, *values)


def test_the_output_folder_of_another_trainer_is_refused_with_its_newest_checkpoint(tmp_path):
    for step in (500, 1000):
        (tmp_path / "outputs" / f"checkpoint-{step}").mkdir(parents=True)
    assert_refused(write_recipe(tmp_path, tmp_path / "outputs"), "model.path", "checkpoint-1000")


def test_a_broken_generation_config_is_refused(model, tmp_path):
    (shutil.copytree(model, tmp_path / "model") / "generation_config.json").write_text("{")
    assert_refused(write_recipe(tmp_path, tmp_path / "model"), "generation_config.json")


def test_an_answer_column_that_math_cannot_read_gets_a_note(model, tmp_path):
    rows = [{"problem": "q", "solution": "Add 2 and 3. So 2 and 3 make 5."}]
    plan = local.plan_of(write_recipe(tmp_path, model, rows=rows, reward=[{"type": "math"}]))
    assert_names(plan.notes[0], "'math'", 0, "data.answer_key")


def test_what_the_model_cannot_do_is_refused(model, tmp_path):
    too_long = write_recipe(tmp_path, model, rollout={"max_response_tokens": 500})
    assert_refused(too_long, "rollout.max_response_tokens", 500, 512)
    small = make_model(tmp_path / "small", vocab_size=50)
    assert_refused(write_recipe(tmp_path, small), "model.path", "tokenizer", 50)


def test_a_hub_model_is_pinned_to_its_commit(model, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--org--tiny", "0123456789" * 4
    shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    plan = local.plan_of(write_recipe(tmp_path, "org/tiny"))
    assert (plan.model.revision, plan.model.folder) == (commit, str(repository / "snapshots" / commit))


@pytest.mark.parametrize(("name", "count"), [("builtin:reading", 64), ("builtin:products", 48)])
def test_the_generated_evaluation_prompts_are_held_out(name, count):
    train, held_out = ({row["question"] for row in BUILTIN[split]()} for split in (name, f"{name}-eval"))
    assert (len(train), len(held_out), train & held_out) == (512, count, set())
