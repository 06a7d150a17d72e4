"""A secret is replaced by its name in each form in which a program may repeat it."""

import html
import json
import urllib.parse

import msgspec
import pytest

from rlctl.system.environment import Environment
from rlctl.text.redaction import RedactedStream, Redactor

KEY = "sk-Zq81mXv0TTb4hJw7Lr2N"
PASSWORD = "p\\ä 's\"/&w"
PEM = "-----BEGIN KEY-----\r\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\r\nBKcwggSjAg==\r\n-----END KEY-----\r\n"


def with_secret(value):
    return Environment.capture({}, ["KEY"], {"KEY": value})


@pytest.mark.parametrize("value", [KEY + "\r", KEY + "\r\n", KEY + "\n", f" {KEY} ", f'"{KEY}"\r', "abcd\r"])
def test_a_secret_is_found_without_the_white_space_or_quotes_around_it(value):
    bare = value.strip().strip('"')
    assert with_secret(value).redact(f"bad key: {bare}.") == "bad key: <KEY>."


def test_a_line_ending_is_no_part_of_a_secret_of_one_line(tmp_path):
    assert with_secret(KEY + "\r").with_secrets()["KEY"] == KEY
    assert with_secret(PEM).with_secrets()["KEY"] == PEM
    forked = msgspec.structs.replace(with_secret("other"), secrets={"KEY": KEY + "\r"})
    assert forked.with_secrets()["KEY"] == KEY
    stored = {"variables": {}, "secrets": {"KEY": KEY + "\r"}, "interpreter": "python", "format": 1}
    (path := tmp_path / "environment.json").write_text(json.dumps(stored))
    assert Environment.read(path).secrets == {"KEY": KEY}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (repr(PASSWORD), "'<KEY>'"),
        (ascii(PASSWORD), "'<KEY>'"),
        (repr(PASSWORD.encode()), "b'<KEY>'"),
        (json.dumps(PASSWORD), '"<KEY>"'),
        (json.dumps(PASSWORD, ensure_ascii=False), '"<KEY>"'),
        (json.dumps(PASSWORD).replace("/", "\\/"), '"<KEY>"'),
        (repr(json.dumps(PASSWORD).encode()), "b'\"<KEY>\"'"),
        (urllib.parse.quote(PASSWORD), "<KEY>"),
        (urllib.parse.urlencode({"key": PASSWORD}), "key=<KEY>"),
        (html.escape(PASSWORD), "<KEY>"),
    ],
)
def test_an_escaped_secret_is_found(written, expected):
    assert with_secret(PASSWORD).redact(written) == expected


def test_each_line_of_a_secret_of_several_is_found_by_itself():
    redact = with_secret(PEM).redact
    assert [redact(f"log: {line}") for line in PEM.splitlines()] == ["log: <KEY>"] * 4
    assert redact(json.dumps(PEM.strip())) == '"<KEY>"'


def test_a_secret_that_was_cut_anywhere_leaves_at_most_eleven_characters():
    redact = with_secret(KEY).redact
    for start in range(len(KEY)):
        for end in range(start + 1, len(KEY) + 1):
            piece = KEY[start:end]
            assert redact(f"({piece}…") == f"({'<KEY>' if len(piece) >= 12 else piece}…"


def test_the_private_parts_of_a_url_are_found_and_other_urls_stay():
    redact = with_secret("https://user:hunter2@example.com/hooks/Zq81mXv0TTb4hJw7").redact
    assert redact("POST /hooks/Zq81mXv0TTb4hJw7 with hunter2") == "POST /hooks/<KEY> with <KEY>"
    assert redact("see https://example.com/hooks") == "see https://example.com/hooks"


def test_the_password_of_a_proxy_is_a_secret_without_being_named():
    environment = Environment.capture({"HTTPS_PROXY": "http://me:hunter2@proxy:3128"}, [])
    assert environment.redact("no route to me:hunter2@proxy") == "no route to me:<HTTPS_PROXY>@proxy"


def test_a_key_in_env_set_is_redacted_and_a_short_value_under_such_a_name_is_not():
    environment = Environment.capture({"OPENAI_API_KEY": KEY, "ANSWER_KEY": "answer"}, [])
    assert environment.redact(f"no answer for {KEY}") == "no answer for <OPENAI_API_KEY>"


def test_a_secret_that_holds_another_is_replaced_whole():
    environment = Environment.capture({}, ["SHORT", "LONG"], {"SHORT": "abcd", "LONG": "xx-abcd-yy"})
    assert environment.redact("xx-abcd-yy abcd") == "<LONG> <SHORT>"


def test_a_stream_is_redacted_wherever_its_reads_end():
    text = f"a {KEY} and open sesame now, ä\r\n"
    data = text.encode()
    for cut in range(len(data)):
        stream = RedactedStream(Redactor({"KEY": KEY, "PHRASE": "open sesame now"}))
        shown = stream.feed(data[:cut]) + stream.feed(data[cut:]) + stream.finish()
        assert shown == "a <KEY> and <PHRASE>, ä\n"


@pytest.mark.parametrize("password", ["pass", "1234", "postgres"])
def test_a_password_that_is_a_word_or_a_number_is_hidden_only_beside_its_user(password):
    url = f"http://me:{password}@proxy:3128"
    ordinary = "3 tests passed, and postgres has 51234 rows"
    for environment in (Environment.capture({"HTTPS_PROXY": url}, []), with_secret(url)):
        assert environment.redact(ordinary) == ordinary
        assert password not in environment.redact(f"no route to me:{password}@proxy")


@pytest.mark.parametrize(
    ("secret", "ordinary"),
    [
        ("/home/user1/project/keys/judge.json", 'File "/home/user1/project/reward.py"'),
        ("sk-00000000000000000000000000", "10**15 is 1000000000000000"),
        (json.dumps({"type": "service_account", "key": KEY}, indent=1), "def find_service_account():"),
    ],
    ids=["a folder", "a number", "a name"],
)
def test_ordinary_text_that_is_also_part_of_a_secret_stays(secret, ordinary):
    assert with_secret(secret).redact(f"{ordinary} {secret}") == f"{ordinary} <KEY>"


@pytest.mark.parametrize("secret", ["qhzvkrwmxtpdlbnc", "correct-horse-battery", "/Zq81mXv0TTb4hJw7Lr2N"])
def test_a_cut_secret_of_letters_or_with_a_slash_is_found(secret):
    assert secret[1:14] not in with_secret(secret).redact(f"bad key {secret[:14]}...")
