"""Rewards see a model's thinking between `<think>` tags, however the model marks it."""

import json

import pytest
import transformers

from rlctl.config.load import recipe_file
from rlctl.engine.algorithms.chat_text import ChatText
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.jobs import grade
from rlctl.engine.rewards import models
from rlctl.rewards.model import ClassifierReward
from rlctl.rewards.types import RewardInput, Truth
from tests.support import dialogues, local
from tests.support.dialogues import Family, chatml, evaluate, evaluation_recipe, make_family_model
from tests.support.models import make_classifier, make_model
from tests.support.plays import environment, script
from tests.support.recipes import write_recipe, write_rows
from tests.support.web import serving

TAGS = "<think> </think>"
FORMAT = {"type": "regex", "name": "format", "pattern": "^<think>.+</think>", "weight": 0.1}
EXACT = {"type": "exact"}
OWN_MARKS = Family(
    chatml().replace(
        "{{ m.content }}", "{{ '<ponder>' ~ m.reasoning ~ '<speak>' if m.reasoning }}{{ m.content }}"
    ),
    "<ponder> <speak>",
)
# The family, and what the model writes before its thinking, after it, and after its answer.
STYLES = {
    "opened by the template": (Family(chatml(opening="<think>")), "", "</think>", "</s>"),
    "special tokens": (Family(chatml(), TAGS), "<think>", "</think>", "</s>"),
    "special tokens, opened": (Family(chatml(opening="<think>"), TAGS), "", "</think>", "</s>"),
    "harmony": (
        dialogues.HARMONY,
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|return|>",
    ),
    "gemma": (dialogues.GEMMA, "<|channel>thought", "<channel|>", "<turn|>"),
    "mistral": (dialogues.MISTRAL, "[THINK]", "[/THINK]", "</s>"),
    "marks that only the template knows": (OWN_MARKS, "<ponder>", "<speak>", "</s>"),
}


@pytest.mark.parametrize("name", STYLES)
def test_only_what_follows_the_thinking_is_the_answer(name, tmp_path, monkeypatch):
    family, opening, closing, stop = STYLES[name]
    tokenizer = make_family_model(tmp_path / "model", family)
    number = {"type": "regex", "name": "number", "pattern": r"\d+", "match_answer": True, "weight": 0.0}
    recipe = evaluation_recipe(tmp_path, [], 3, reward=[EXACT, FORMAT, number])
    turns = [f"{opening}Hm.{closing}12{stop}", f"{opening}12{closing}No.{stop}", f"{opening}12"]
    samples = evaluate(recipe, monkeypatch, tokenizer, *([turn] for turn in turns))
    assert [sample.rewards for sample in samples] == [
        {"exact": 1, "format": 1, "number": 1},
        {"exact": 0, "format": 1, "number": 0},
        {"exact": 0, "format": 0, "number": 0},
    ]
    assert [sample.response for sample in samples] == [
        "<think>Hm.</think>12",
        "<think>12</think>No.",
        "<think>12",
    ]


@pytest.mark.parametrize("opening", ["", "<think>\n\n</think>\n\n"], ids=["no block", "a closed block"])
def test_no_tag_is_added_unless_the_prompt_leaves_a_block_open(opening, tmp_path, monkeypatch):
    tokenizer = make_family_model(tmp_path / "model", Family(chatml(opening=opening)))
    recipe = evaluation_recipe(tmp_path, [], rows=[{"question": "Begin with <think>", "answer": "12"}])
    (sample,) = evaluate(recipe, monkeypatch, tokenizer, ["[THINK]Hm.[/THINK]</s>"])
    assert sample.response == "[THINK]Hm.[/THINK]"


def test_an_environment_is_not_given_the_analysis_channel(tmp_path, monkeypatch):
    family, opening, closing, stop = STYLES["harmony"]
    tokenizer = make_family_model(tmp_path / "model", family)
    recipe = evaluation_recipe(tmp_path, [environment(turns=2)], reward=[{"type": "environment"}])
    (sample,) = evaluate(recipe, monkeypatch, tokenizer, [f"{opening}Hm.{closing}ab{stop}"] * 2)
    assert sample.reward == 0.4  # a tenth for each character that the environment heard
    between = "<|start|>user<|message|>heard 1..<|end|><|start|>assistant"
    assert tokenizer.decode(sample.segments[2].tokens) == between


@pytest.mark.parametrize(
    ("special", "reward"), [("", "exact"), (TAGS, "math")], ids=["plain tags", "special tokens"]
)
def test_a_completion_learnt_by_heart_earns_the_answer_and_the_format(special, reward, tmp_path):
    template = chatml(opening="<think>\n").replace("m.content", "m.content.split('</think>')[-1]")
    make_family_model(tmp_path / "model", Family(template, special))
    row = {"prompt": "3*4?", "response": "<think>\nHm.\n</think>\n12", "answer": "12"}
    teaching = write_recipe(
        tmp_path,
        tmp_path / "model",
        rows=[row],
        algorithm={"type": "sft"},
        data={"eval": "rows.jsonl"},
        rollout={"prompts_per_step": None, "samples_per_prompt": None, "max_response_tokens": 24},
        reward=[{"type": reward}, FORMAT],
        train={"steps": 30, "batch_size": 1, "lr": 1e-2},
    )
    write_rows(tmp_path / "held-out.jsonl", [row | {"prompt": "4*3?"}])
    assert local.run(teaching).metrics[30]["eval/reward"] == pytest.approx(1.1)


def graded(folder, model, *rows):
    recipe = recipe_file.load(str(write_recipe(folder, model, reward=[EXACT, FORMAT])), for_grading=True)
    file = write_rows(folder / "completions.jsonl", [row | {"answer": "12"} for row in rows])
    return [score["reward"] for score in grade.run(recipe.model_dump(mode="json"), str(file), True)]


def test_grade_reads_each_familys_marks_without_the_model(tmp_path):
    names = ("opened by the template", "harmony", "gemma", "mistral")
    rows = [{"response": f"{STYLES[name][1]}Hm.{STYLES[name][2]}12"} for name in names]
    assert graded(tmp_path, "org/model", *rows) == [1.1] * 4


@pytest.mark.parametrize(("opening", "rewards"), [("<think>", [1.1, 0, 1]), ("", [1, 1, 1])])
def test_grade_asks_the_template_whether_a_completion_began_in_a_block(opening, rewards, tmp_path):
    make_family_model(tmp_path / "model", Family(chatml(opening=opening)))
    rows = [{"response": "Hm.</think>12"}, {"response": "12", "finish": "length"}, {"response": "12"}]
    assert graded(tmp_path, tmp_path / "model", *rows) == rewards


def test_rft_keeps_a_completion_with_the_tag_that_the_template_wrote(tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", template=chatml(opening="<think>"))
    script(monkeypatch, lambda request: "Hm.</think>12")
    recipe = write_recipe(
        tmp_path,
        model,
        rows=[{"question": "3*4?", "answer": "12"}],
        algorithm={"type": "rft"},
        rollout={"prompts_per_step": 1, "max_response_tokens": 20},
        reward=[EXACT],
        train={"steps": None},
    )
    lines = (local.run(recipe).folder.rounds / "round-1.jsonl").read_text().splitlines()
    assert {json.loads(line)["messages"][-1]["content"] for line in lines} == {"<think>Hm.</think>12"}


@pytest.mark.landlock
@pytest.mark.parametrize("name", ["special tokens, opened", "harmony"])
def test_the_judge_and_the_code_reward_read_only_what_follows_the_thinking(name, tmp_path, monkeypatch):
    family, opening, closing, stop = STYLES[name]
    tokenizer = make_family_model(tmp_path / "model", family)
    right, wrong = (f"```python\ndef double(x):\n    return {value}\n```" for value in ("2 * x", "x"))

    def judge(path, body):
        score = 10 * ("2 * x" in body["messages"][0]["content"])
        return 200, {"choices": [{"message": {"content": f"Score: {score}"}}]}

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    turns = [f"{opening}{wrong}{closing}{right}{stop}", f"{opening}{right}{closing}No.{stop}"]
    with serving(judge) as server:
        rewards = [{"type": "code"}, {"type": "judge", "url": server.url, "model": "wise"}]
        rows = [{"question": "Go.", "answer": ["assert double(2) == 4"]}] * 3
        recipe = evaluation_recipe(tmp_path, [], rows=rows, reward=rewards)
        samples = evaluate(recipe, monkeypatch, tokenizer, *([turn] for turn in [*turns, opening + right]))
    scores = [(sample.rewards["code"], sample.rewards["judge"]) for sample in samples]
    assert scores == [(1, 1), (0, 0), (0, 0)]


@pytest.mark.parametrize("repeats", [1, 50], ids=["short", "long"])
def test_a_completion_after_a_prefill_is_thinking_if_the_prefill_left_the_block_open(
    repeats, tmp_path, monkeypatch
):
    tokenizer = make_family_model(tmp_path / "model", Family(chatml(), TAGS))
    prefills = ["<think>" + "Hm. " * repeats + "So", "<think>Hm.</think>" + "Well. " * repeats + "So"]
    rows = [
        {"prompt": [{"role": "user", "content": "Go."}, {"role": "assistant", "content": prefill}]}
        | {"answer": "12"}
        for prefill in prefills
    ]
    samples = evaluate(evaluation_recipe(tmp_path, [], rows=rows), monkeypatch, tokenizer, *[["12</s>"]] * 2)
    assert [(sample.response, sample.reward) for sample in samples] == [("<think>12", 0), ("12", 1)]


@pytest.mark.parametrize("name", ["opened by the template", "harmony"])
def test_only_the_end_of_a_long_prompt_is_decoded_for_each_completion(name, tmp_path, monkeypatch):
    family, opening, closing, _ = STYLES[name]
    tokenizer = make_family_model(tmp_path / "model", family)
    recipe = recipe_file.load(str(write_recipe(tmp_path, tmp_path / "model")))
    renderer = Renderer(tokenizer, recipe, [], "")
    prompt = renderer([{"role": "user", "content": "Go. " * 1000}], None)
    completion = renderer.encode(f"{opening}Hm.{closing}12", opening=False)
    decode, lengths = tokenizer.decode, []

    def counting(tokens, **options):
        lengths.append(len(tokens))
        return decode(tokens, **options)

    monkeypatch.setattr(tokenizer, "decode", counting)
    assert renderer.completion_text(prompt, completion) == "<think>Hm.</think>12"
    assert sum(lengths) < 200


@pytest.mark.parametrize(("prefill", "response"), [("", "<think>So 12."), ("<think>So", "<think> 12.")])
def test_a_reward_model_reads_one_think_tag_as_its_own_token(prefill, response, tmp_path):
    tokenizer = make_family_model(tmp_path / "model", Family(chatml(), TAGS))
    folder = make_classifier(tmp_path / "classifier", tmp_path / "model")
    tokenizer.save_pretrained(folder)
    tokens = tokenizer("<s>user:Go.</s><s>assistant:<think>So 12.</s>", add_special_tokens=False)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = plain(tokens.convert_to_tensors("pt", prepend_batch_axis=True).input_ids).logits.item()
    messages = [{"role": "user", "content": "Go."}]
    if prefill:
        messages.append({"role": "assistant", "content": prefill, "prefix": True})
    grader = models.load_on_cpu(ClassifierReward(type="classifier", path=str(folder)))
    assert grader(RewardInput(response, Truth("", "", {}), messages=messages)).value == pytest.approx(
        expected
    )


def test_sdpos_teacher_is_shown_a_solution_without_its_thinking(tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", template=chatml(opening="<think>"))
    script(monkeypatch, lambda request: "Hm.</think>12" if request.key.sample == 0 else "12</think>No.")
    render, shown = ChatText.render, []

    def recording(chat, messages, prompt):
        shown.append(messages[-1]["content"])
        return render(chat, messages, prompt)

    monkeypatch.setattr(ChatText, "render", recording)
    recipe = write_recipe(
        tmp_path,
        model,
        rows=[{"question": "3*4?", "answer": "12"}],
        algorithm={"type": "sdpo", "solution_template": "{prompt} {solution}"},
        rollout={"prompts_per_step": 1, "samples_per_prompt": 2, "max_response_tokens": 20},
        reward=[EXACT],
        train={"steps": 1},
    )
    local.run(recipe)
    assert shown == ["3*4? 12"]
