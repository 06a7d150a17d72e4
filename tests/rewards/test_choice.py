"""The `choice` reward: which option a completion chooses, and which option a row's answer names."""

import pytest

from rlctl.engine.jobs import grade
from rlctl.rewards.choice import ChoiceReward
from rlctl.rewards.chosen_option import Options, chosen_option
from rlctl.rewards.types import RewardInput
from tests.support import local
from tests.support.recipes import SHORT, write_recipe, write_rows
from tests.support.refusals import refused
from tests.support.rows import assert_refused, checked

CITIES = ["Rome", "Paris", "St. Louis", "None of the above"]
LETTERS = list("ABCD")


@pytest.mark.parametrize(
    ("expected", "completions"),
    [
        (0, ["A", "a", "Answer: A", "A is correct", "The answer is A because it is old.", "1"]),
        (1, ["(b)", "**B**", "B) paris.", "Paris", "2", "Option 2", "#### B", "I think it is B", "B, not A"]),
        (1, [r"$\boxed{\text{B}}$", r"\boxed{\textbf{(B) } Paris}", "<answer>\nParis\n</answer>"]),
        (1, ["**Final Answer:**\n\nB. Paris", '{"reason": "Rome is wrong",\n"answer": "B"}']),
        (
            1,
            ["The answer is B. Rome is in Italy.", "A city on the Seine is Paris.", "B\n\nRome is in Italy."],
        ),
        (1, ["The answer is A. Wait, no. The answer is B.", "A. Rome\nB. Paris\n\nAnswer: B"]),
        (1, ["1. Rome is in Italy.\n2. So it is B.", "Answer: B\nI hope this answer is helpful."]),
        (2, ["The answer is St. Louis."]),
        (3, ["None of the above"]),
        (None, ["", "E", "5", "Parisian", "\ue001", "not B", "B is wrong", "I don't think the answer is B"]),
        (
            None,
            ["A or B", "B or c", "A, B", "AB", "B A", "A/B", "Rome or Paris", "1 or 2", "1\n2", "B (or C)"],
        ),
        (None, ["B. Or maybe A.", "The answer is B. It could also be C.", "B because it fits, or maybe A"]),
        (None, [r"\boxed{A} or \boxed{B}", r"A or \boxed{B}", r"\boxed{B} or A", "\\boxed{A}\n\\boxed{B}"]),
        (
            None,
            ["<answer>A</answer><answer>B</answer>", "A. Rome\nB. Paris", "A. Paris", "Answer: A\nAnswer: B"],
        ),
    ],
)
def test_a_completion_chooses_one_option_or_none(expected, completions):
    chosen = {text: chosen_option(text, Options(LETTERS, CITIES, 0)) for text in completions}
    assert chosen == dict.fromkeys(completions, expected)


def test_a_number_is_a_result_and_no_index_if_the_options_are_numbers():
    options = Options(LETTERS, ["4", "2", "-2", "1/2"], 0)
    expected = {"4": 0, "2": 1, "-2": 2, "1/2": 3, "1": None, "3": None, "2.5": None, "12": None}
    expected |= dict.fromkeys([r"\boxed{2\sqrt{3}}", r"\frac{2}{3}", "x^2"])
    assert {text: chosen_option(text, options) for text in expected} == expected


def test_an_option_that_is_a_common_word_does_not_hide_the_answer():
    options = Options(LETTERS, ["the", "is", "answer", "choice"], 0)
    expected = {"The answer is D.": 3, "Answer: B": 1, r"\boxed{A}": 0, "<answer>choice</answer>": 3}
    assert {text: chosen_option(text, options) for text in expected} == expected


def test_the_sentence_in_which_a_truncated_completion_stops_is_no_answer():
    texts = ["B", "Answer: B. It", "First consider Paris"]
    assert [chosen_option(text, Options(LETTERS, CITIES, 0), finished=False) for text in texts] == [
        1,
        1,
        None,
    ]


def asked(answer, choices=CITIES[:3], question="Which?"):
    return {"question": question, "choices": choices, "answer": answer}


@pytest.mark.parametrize(
    ("rows", "right", "wrong"),
    [
        ([asked("B")], ["B", "Paris", "2"], ["A", "Rome", "1"]),
        ([asked("paris")], ["B", "Paris"], ["C"]),
        ([asked(1), asked(0)], ["B", "Paris", "1", "option 2"], ["A", "2"]),
        ([asked(1), asked(3)], ["A", "Rome", "1"], ["B"]),
        ([asked("2", {"text": ["x", "y"], "label": ["1", "2"]})], ["B", "y"], ["A"]),
        ([asked(1, ["2", "0", "1"]), asked(0, ["7", "8"])], ["B", "0"], ["C", "1"]),
        ([asked("Paris", "A) Rome, B) Paris")], ["B"], ["A"]),
        ([asked("A", ["Rome", "Paris"], "Which?\nA. Paris\nB. Rome")], ["A", "Paris", "1"], ["Rome"]),
        ([asked("no", ["yes", "no"], "Answer yes or no.")], ["No."], ["yes", "yes or no"]),
        (
            [{"question": "1. Big\n2. Old\nWhich?\n(A) Rome\n(B) Paris\nSay!", "answer": "Paris"}],
            ["B"],
            ["A"],
        ),
        ([{"question": "Which? A. Rome B. Paris", "answer": "B"}], ["Paris"], ["Rome"]),
        ([{"question": "Which?", "answer": "(c)"}], ["C"], ["A", "C or D"]),
    ],
)
def test_a_rows_answer_may_be_a_letter_an_index_or_a_text(tmp_path, rows, right, wrong):
    truth = checked(write_rows(tmp_path / "rows.jsonl", rows), reward="choice").prompts[0].truth
    score = ChoiceReward(type="choice").build(8)
    values = {text: score(RewardInput(f"<think>A or B</think>{text}", truth)).value for text in right + wrong}
    assert values == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ([asked(1), asked(2)], ["index from 0", "index from 1", "answer_format"]),
        ([asked("2", ["2", "4", "6"])], ["text", "index from 0", "answer_format"]),
        ([asked("AC")], ["AC"]),
        ([asked("E")], ["'E'"]),
        ([{"question": "Which?", "answer": 2}], ["choices"]),
    ],
)
def test_an_answer_that_names_no_single_option_is_refused(tmp_path, rows, named):
    assert_refused(write_rows(tmp_path / "rows.jsonl", rows), "line 1", *named, reward="choice")


def test_grade_reads_an_ambiguous_index_as_answer_format_says(tmp_path):
    rows = str(
        write_rows(tmp_path / "rows.jsonl", [asked(1) | {"response": text} for text in ("A", "Paris")])
    )

    def rewards(**settings):
        recipe = {"model": {"path": "/none"}, "reward": [{"type": "choice", **settings}]}
        return [row["reward"] for row in grade.run(recipe, rows, debug=True)]

    assert (rewards(answer_format="index from 0"), rewards(answer_format="index from 1")) == ([0, 1], [1, 0])
    with refused("line 1", "answer_format"):
        rewards()


def test_an_index_format_that_another_file_needs_leaves_arcs_numeric_labels_alone(tmp_path):
    texts = ["Rome", "Paris", "Oslo"]
    rows = [
        asked(labels[1], {"text": texts, "label": list(labels)}) | {"response": "Paris"}
        for labels in ("123", "ABC")
    ]
    recipe = {"model": {"path": "/none"}, "reward": [{"type": "choice", "answer_format": "index from 0"}]}
    graded = grade.run(recipe, str(write_rows(tmp_path / "arc.jsonl", rows)), debug=True)
    assert [row["reward"] for row in graded] == [1, 1]


def test_each_source_has_the_answer_format_of_its_own_reward(tmp_path):
    rows = [asked(1) | {"response": "Paris", "data_source": source} for source in "01"]
    rewards = [
        {"type": "choice", "name": n, "sources": [n], "answer_format": f"index from {n}"} for n in "01"
    ]
    recipe = {"model": {"path": "/none"}, "reward": rewards}
    graded = grade.run(recipe, str(write_rows(tmp_path / "rows.jsonl", rows)), debug=True)
    assert [row["reward"] for row in graded] == [1, 0]


def test_check_scores_a_templates_options_under_any_column_name(model, tmp_path):
    rows = [{"stem": f"Q{index}", "cities": CITIES, "label": index} for index in range(3)]
    data = {"prompt_template": "{stem}\n{cities}"}
    recipe = write_recipe(tmp_path, model, rows=rows, data=data, reward=[{"type": "choice"}], rollout=SHORT)
    plan = local.plan_of(recipe)
    assert plan.trial_reward == 1 and "Q0\nA. Rome\nB. Paris\n" in plan.prompt
