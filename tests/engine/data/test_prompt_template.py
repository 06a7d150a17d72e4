"""`data.prompt_template`."""

import pytest

from rlctl.config.load import recipe_file
from rlctl.config.validate.notes import recipe_notes
from tests.support.recipes import write_recipe, write_rows
from tests.support.refusals import refused
from tests.support.rows import assert_refused, checked, csv_text, write

ROW = {
    "q": "Why {x} {q}?",
    "x": 7,
    "meta": {"hint": "h"},
    "docs": ["one", "two"],
    "none": None,
    "answer": "5",
}
CITIES = ["Rome", "Paris"]


def prompt(text):
    return f"<s>[user]{text}[assistant]"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{q} {x}{none}", "Why {x} {q}? 7"),
        ("{ Meta.Hint }: {meta}", 'h: {"hint": "h"}'),
        ("{docs} {docs[1]}", "one\ntwo two"),
        (
            r"{x} in \boxed{}, as \boxed{answer} or \frac{a}{b}",
            r"7 in \boxed{}, as \boxed{answer} or \frac{a}{b}",
        ),
        ('{x} as {"a": {"b": 1}} or {"x": {x}}', '7 as {"a": {"b": 1}} or {"x": 7}'),
        (r"{x} \boxed{{}} {{x}} \sqrt{{{x}}}", r"7 \boxed{} {x} \sqrt{7}"),
        ("} {x}^{2} {A, B} {", "} 7^{2} {A, B} {"),
    ],
)
def test_columns_are_filled_in_once_and_other_braces_stay_text(tmp_path, template, expected):
    rows = write_rows(tmp_path / "rows.jsonl", [ROW])
    assert checked(rows, prompt_template=template).read == [(prompt(expected), "5")]


@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        (CITIES, 1),
        ({"text": CITIES, "label": ["1", "2"]}, "2"),
        ({"A": "Rome", "B": "Paris"}, "Paris"),
        ([{"label": "A", "text": "Rome"}, {"label": "B", "text": "Paris"}], "B"),
    ],
)
def test_options_are_listed_with_letters_where_the_template_puts_them(tmp_path, choices, answer):
    first = {"stem": "Italy?", "choices": CITIES, "answer": 0 if answer == 1 else "A"}
    rows = write_rows(
        tmp_path / "rows.jsonl", [first, {"stem": "France?", "choices": choices, "answer": answer}]
    )
    result = checked(rows, prompt_template="{stem}\n{choices}\nLetter:")
    assert result.read[1] == (prompt("France?\nA. Rome\nB. Paris\nLetter:"), "B")


def test_a_table_as_excel_saves_it_gives_the_same_prompt(tmp_path):
    text = csv_text([{"The Stem": "France?", "Options": str(CITIES), "Answer": "Paris"}], ";")
    rows = write(tmp_path / "rows.csv", "\ufeffQuiz\r\n" + text.replace("\n", "\r\n"))
    result = checked(rows, prompt_template="{the_stem}\n{options}")
    assert result.read == [(prompt("France?\nA. Rome\nB. Paris"), "B")]


def test_nothing_is_added_to_a_template(tmp_path):
    row = {"question": "France?", "context": "Europe", "choices": CITIES, "answer": "B"}
    result = checked(write_rows(tmp_path / "rows.jsonl", [row]), prompt_template="Q: {question}")
    assert result.read == [(prompt("Q: France?"), "Paris")]
    assert all(any(column in note for note in result.notes) for column in ("choices", "context"))


def test_a_conversation_keeps_its_earlier_messages(tmp_path):
    row = {"prompt": [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}], "answer": "1"}
    result = checked(write_rows(tmp_path / "rows.jsonl", [row]), prompt_template="{prompt} Be brief.")
    assert result.read == [("<s>[system]S[user]U Be brief.[assistant]", "1")]


def test_an_empty_column_gets_a_note(tmp_path):
    (note,) = checked(write_rows(tmp_path / "rows.jsonl", [ROW]), prompt_template="{q}{none}").notes
    assert "'none'" in note


def test_a_system_column_is_shown_once(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"system": "S", "q": "U", "answer": "1"}])
    assert checked(rows, prompt_template="{q}").read == [("<s>[system]S[user]U[assistant]", "1")]
    assert checked(rows, prompt_template="{system} {q}").read == [(prompt("S U"), "1")]


def test_a_backslash_and_n_from_the_shell_gets_a_note(tmp_path):
    recipe = recipe_file.load(str(write_recipe(tmp_path, "/model")), [r"data.prompt_template={a}\n{b}"])
    assert [note.partition(":")[0] for note in recipe_notes(recipe)] == ["data.prompt_template"]


@pytest.mark.parametrize("setting", [r'data.system="Use \boxed{}."', r"rollout.stop=['\n\n']"])
def test_a_backslash_between_the_wrong_quotes_gets_a_note(tmp_path, setting):
    recipe = recipe_file.load(str(write_recipe(tmp_path, "/model")), [setting])
    assert [note.partition(":")[0] for note in recipe_notes(recipe)] == [setting.partition("=")[0]]


def test_sft_trains_on_the_completion_after_the_template(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"en": "cat", "fr": "chat"}])
    result = checked(rows, "sft", prompt_template="In French: {en}", response_key="fr")
    assert (result.read[0][0], result.completions) == (prompt("In French: cat"), ["chat</s>"])


@pytest.mark.parametrize(
    ("template", "place", "named"),
    [
        ("{question}", "line 1", "q, x, meta"),
        ("{q.__class__}", "line 1", "q.__class__"),
        ("{docs[2]}", "line 1", "docs"),
        ("{none}", "line 1", "empty"),
        ("{q} Reply with {answer}", "data.prompt_template", "{answer}"),
    ],
)
def test_a_template_that_does_not_fit_the_rows_is_refused(tmp_path, template, place, named):
    assert_refused(write_rows(tmp_path / "rows.jsonl", [ROW]), place, named, prompt_template=template)


@pytest.mark.parametrize("template", ["{{question}}", "{question} {x:.2f}", "{question!r}"])
def test_a_template_in_another_syntax_is_refused(tmp_path, template):
    with refused("data.prompt_template", "braces"):
        recipe_file.load(str(write_recipe(tmp_path, "/model", data={"prompt_template": template})))


def test_choices_stands_for_the_options_of_a_file_with_a_column_for_each(tmp_path):
    rows = write(tmp_path / "mmlu.csv", "Question,A,B,C,Answer\nFrance?,Rome,Paris,Oslo,B\n")
    result = checked(rows, prompt_template="{question}\n{choices}\nLetter:")
    assert result.read == [(prompt("France?\nA. Rome\nB. Paris\nC. Oslo\nLetter:"), "B")]
    assert not result.notes
