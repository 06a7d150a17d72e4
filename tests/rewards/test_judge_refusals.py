"""A judge that refuses a request: for a field, for its rate limit, or for good."""

import email.utils
import time
from types import SimpleNamespace

import pytest

from rlctl.engine.jobs import grade
from rlctl.rewards.judge import JudgeReward
from rlctl.rewards.types import RewardInput, Truth
from rlctl.system import http_client
from tests.support.recipes import write_rows
from tests.support.web import serving

SAMPLE = RewardInput("It is 4.", Truth("sums", "4", {}))
SCORED = 200, {"choices": [{"message": {"content": "Score: 7"}, "finish_reason": "stop"}]}
NOW = 1_800_000_000


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the judge's waits advance."""
    clock = SimpleNamespace(waits=[])
    clock.monotonic = lambda: sum(clock.waits)
    clock.time = lambda: NOW + sum(clock.waits)
    monkeypatch.setattr(http_client, "time", clock, raising=False)
    return clock


def judge_at(server, clock=None, **settings):
    judge = JudgeReward(type="judge", url=server.url, model="wise", **settings).build(0)
    if clock:
        judge.closed.wait = clock.waits.append
    return judge


def refusing(status, message, **more):
    return status, {"error": {"message": message, **more}}


def reasoning_model(path, body):
    if "max_tokens" in body:
        return refusing(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if body.get("temperature", 1) != 1:
        return refusing(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    return SCORED


@pytest.mark.parametrize(
    "body",
    [{"error": {"message": "no such model"}}, {"detail": "no such model"}, b"<p>no such\nmodel</p>"],
    ids=["openai", "fastapi", "html"],
)
def test_the_error_has_the_servers_message(body):
    with serving(lambda *_: (400, body)) as server:
        error = judge_at(server)(SAMPLE).error
    assert "400" in error and "no such model" in error and len(server.seen) == 1


def test_the_message_is_short_and_has_neither_the_key_nor_an_escape(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "open-sesame\r")
    with serving(lambda *_: refusing(401, "bad key open-sesame \x1b[2J" + " word" * 9000)) as server:
        error = judge_at(server, key_secret="JUDGE_KEY")(SAMPLE).error
    assert "bad key <JUDGE_KEY>" in error and "\x1b" not in error and len(error) < 600


def test_a_model_that_refuses_temperature_0_and_max_tokens_is_asked_as_it_wants():
    with serving(reasoning_model) as server:
        judge = judge_at(server, options={"max_tokens": 900})
        assert [judge(SAMPLE).value, judge(SAMPLE).value] == [0.7, 0.7]
    last = server.seen[-1][1]
    assert len(server.seen) == 4
    assert (set(last), last["max_completion_tokens"]) == ({"model", "messages", "max_completion_tokens"}, 900)


def test_a_temperature_that_the_recipe_gives_is_never_dropped():
    with serving(reasoning_model) as server:
        assert "'temperature' does not support" in judge_at(server, options={"temperature": 0})(SAMPLE).error


def test_an_error_that_only_mentions_the_temperature_does_not_change_later_requests():
    answers = [refusing(400, "the prompt about temperature is too long")] * 2 + [SCORED]
    with serving(lambda *_: answers.pop(0)) as server:
        judge = judge_at(server)
        assert "too long" in judge(SAMPLE).error and judge(SAMPLE).value == 0.7
    assert server.seen[-1][1]["temperature"] == 0


def test_a_judge_that_was_cut_off_gives_no_score():
    cut = {"choices": [{"message": {"content": "Score: 1"}, "finish_reason": "length"}]}
    with serving(lambda *_: (200, cut)) as server:
        assert "max_tokens" in judge_at(server)(SAMPLE).error


def test_a_rate_limit_of_minutes_is_waited_out_and_uses_up_no_retries(clock):
    with serving(lambda *_: SCORED if clock.monotonic() > 300 else refusing(429, "slow down")) as server:
        assert judge_at(server, clock)(SAMPLE)[:3] == (0.7, {}, None)
    assert len(server.seen) < 25


@pytest.mark.parametrize(
    ("status", "header", "seconds"),
    [
        (429, "90", 90),
        (429, "2.5", 2.5),
        (503, "90", 90),
        (429, email.utils.formatdate(NOW + 75, usegmt=True), 75),
    ],
)
def test_retry_after_is_honoured(status, header, seconds, clock):
    answers = [(status, {}, {"Retry-After": header}), SCORED]
    with serving(lambda *_: answers.pop(0)) as server:
        assert judge_at(server, clock, retries=0)(SAMPLE).value == 0.7
    assert clock.waits == [seconds]


def test_a_limit_that_never_ends_is_an_error_and_is_waited_for_only_once(clock):
    with serving(lambda *_: refusing(429, "slow down")) as server:
        judge = judge_at(server, clock)
        errors = [judge(SAMPLE).error for _ in range(3)]
    assert all("429" in error and "slow down" in error for error in errors)
    assert sum(clock.waits) == pytest.approx(600)


@pytest.mark.parametrize(
    "answer",
    [(429, {}, {"Retry-After": "86400"}), refusing(429, "Check your plan.", code="insufficient_quota")],
    ids=["a day", "no credit"],
)
def test_a_limit_that_no_wait_would_end_is_an_error_at_once(answer, clock):
    with serving(lambda *_: answer) as server:
        assert "429" in judge_at(server, clock)(SAMPLE).error
    assert clock.waits == []


def test_the_rewards_deadline_does_not_cut_the_wait_short(tmp_path):
    until = []

    def answer(path, body):
        until.append(time.monotonic() + 1.25)
        return SCORED if time.monotonic() >= until[0] else (429, {}, {"Retry-After": "1.25"})

    with serving(answer) as server:
        reward = {"type": "judge", "url": server.url, "model": "wise", "timeout_seconds": 1, "retries": 0}
        file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "2 + 2?", "response": "4", "answer": "4"}])
        (row,) = grade.run({"model": {"path": "none"}, "reward": [reward]}, str(file), False)
    assert (row["reward"], row["timed_out"], len(server.seen)) == (0.7, False, 2)


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ("It is right, but has no <think> tags. Score: 7", 0.7),
        ("<think>Score: 1</think>Score: 7", 0.7),
        ("<think>Perhaps Score: 7", None),
    ],
)
def test_only_the_judges_own_thinking_is_left_out_of_its_verdict(content, value):
    with serving(lambda *_: (200, {"choices": [{"message": {"content": content}}]})) as server:
        verdict = judge_at(server)(SAMPLE)
    assert (None if verdict.error else verdict.value) == value
