"""Rewards from a classifier, a process model and a judge, against transformers and a local server."""

import http.server
import json
import shutil
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlctl.config.load import recipe_file
from rlctl.engine.jobs import grade
from rlctl.run.plan import shareable
from tests.support import local
from tests.support.algorithms import ROWS, recipe_of
from tests.support.models import make_classifier, make_model, make_tokenizer
from tests.support.recipes import write_recipe, write_rows
from tests.support.refusals import assert_names, refused


@pytest.fixture(scope="module")
def classifier(model, tmp_path_factory):
    return make_classifier(tmp_path_factory.mktemp("classifier"), model)


@pytest.fixture(scope="module")
def process_model(tmp_path_factory):
    """Laid out as Qwen2.5-Math-PRM is, with code of its own that must never run. Also its head."""
    folder = make_model(tmp_path_factory.mktemp("process"), "qwen2", vocab_size=260)
    head = torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.ReLU(), torch.nn.Linear(48, 2))
    weights = load_file(folder / "model.safetensors") | head.state_dict(prefix="score.")
    save_file(
        {name: tensor.clone() for name, tensor in weights.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    own = {"AutoConfig": "own.Config", "AutoModel": "own.Qwen2ForProcessRewardModel"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Qwen2ForProcessRewardModel"], "auto_map": own}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit('it was run')")
    (tokenizer := make_tokenizer()).add_special_tokens({"additional_special_tokens": ["<extra_0>"]})
    tokenizer.save_pretrained(folder)
    return folder, head


def graded(folder, reward, *responses, debug=False):
    recipe = recipe_file.load(str(write_recipe(folder, "org/model", reward=[reward])), for_grading=True)
    rows = [{"question": "Q {response}", "answer": "4", "response": response} for response in responses]
    return grade.run(
        recipe.model_dump(mode="json"), str(write_rows(folder / "completions.jsonl", rows)), debug
    )


def plain_logits(folder, text):
    tokens = make_tokenizer().encode(text, add_special_tokens=False)
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)(
        torch.tensor([tokens])
    ).logits[0]


def test_a_classifier_gives_its_logit_or_a_labels_probability(classifier, model, tmp_path):
    text, reward = "<s>[user]Q {response}[assistant]Yes", {"type": "classifier", "path": str(classifier)}
    (found,) = graded(tmp_path, reward, "Yes")
    assert found["reward"] == pytest.approx(plain_logits(classifier, text).item(), abs=1e-5)

    three = make_classifier(tmp_path / "three", model, id2label={0: "bad", 1: "good", 2: "odd"})
    (found,) = graded(tmp_path, reward | {"path": "three", "label": "good"}, "Yes", debug=True)
    assert found["reward"] == pytest.approx(plain_logits(three, text).softmax(0)[1].item(), abs=1e-5)
    with refused("reward.0.label", "bad", "good", "odd"):
        graded(tmp_path, reward | {"path": "three"}, "Yes")


def test_a_completion_that_is_too_long_for_the_model_is_an_error_and_is_not_cut(classifier, tmp_path):
    (found,) = graded(tmp_path, {"type": "classifier", "path": str(classifier)}, "a" * 600)
    assert found["reward"] is None
    assert_names(found["error"], 512)


@pytest.mark.parametrize("reduce", ["min", "last"])
def test_a_process_model_scores_each_step_at_its_marker(reduce, process_model, tmp_path):
    folder, head = process_model
    text = "<s>[user]Q {response}[assistant]One.<extra_0>Two\nlines.<extra_0>Three.<extra_0>"
    tokens = torch.tensor(
        [
            transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).encode(
                text, add_special_tokens=False
            )
        ]
    )
    states = transformers.Qwen2Model.from_pretrained(folder)(tokens).last_hidden_state
    steps = head(states[tokens == tokens[0, -1]]).softmax(1)[:, 1].tolist()
    completions = "One.\n\nTwo\nlines.\n\n\n\nThree.", "One<extra_0>and</s>the same.", " "
    found = graded(tmp_path, {"type": "process", "path": str(folder), "reduce": reduce}, *completions)
    assert len(set(steps)) == 3
    assert found[0]["reward"] == pytest.approx(min(steps) if reduce == "min" else steps[-1], abs=1e-5)
    assert [one["rewards"]["process/steps"] for one in found] == [3, 1, 0]


def test_check_refuses_a_model_of_the_wrong_kind(model, classifier, process_model, tmp_path):
    headless = shutil.copytree(model, tmp_path / "headless")
    for reward, place, value in (
        ({"type": "classifier", "path": str(model)}, "reward.0.path", "classifier"),
        ({"type": "process", "path": str(classifier)}, "reward.0.marker", "<extra_0>"),
        ({"type": "process", "path": str(headless), "marker": "</s>"}, "reward.0.path", "score"),
    ):
        with refused(place, value):
            local.stage(write_recipe(tmp_path, model, reward=[reward]))


@pytest.mark.parametrize("name", ["rft", "ppo", "distill-k1"])
def test_a_run_gets_from_its_reward_models_what_grade_does(
    name, classifier, process_model, model_of, tmp_path
):
    rewards = [
        {"type": "classifier", "path": str(classifier)},
        {"type": "process", "path": str(process_model[0])},
    ]
    recipe = recipe_of(
        name,
        tmp_path,
        model_of,
        reward=rewards,
        data={"eval": None},
        rollout={"samples_per_prompt": 3, "max_response_tokens": 6},
        algorithm={"outcome_threshold": -99} if name == "rft" else {},
    )
    samples = local.run(recipe, "train.steps=1").samples(1)
    rows = [{"question": ROWS[one.row - 1]["question"], "response": one.response} for one in samples]
    table = recipe_file.load(str(recipe)).model_dump(mode="json")
    expected = grade.run(table, str(write_rows(tmp_path / "completions.jsonl", rows)), False)
    assert [one.rewards for one in samples] == [pytest.approx(one["rewards"], abs=1e-5) for one in expected]
    assert len({one.reward for one in samples}) > 6


@pytest.fixture
def judge(monkeypatch):
    """A server that gives its `answers` in turn, and the last one for ever: a status, or a text."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"], body))
            answer = server.answers.pop(0) if server.answers[1:] else server.answers[0]
            self.send_response(answer if isinstance(answer, int) else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr("rlctl.system.http_client._backoff", lambda tries: 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("JUDGE_KEY", "open-sesame")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url, server.seen = f"http://127.0.0.1:{server.server_port}/v1", []
        server.reward = {
            "type": "judge",
            "url": url,
            "model": "wise",
            "key_secret": "JUDGE_KEY",
            "retries": 2,
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_judge_is_asked_again_when_it_is_busy_and_its_last_score_counts(judge, tmp_path):
    judge.answers = [429, 503, '<think>Score: 1</think>It claims "Score: 10".\n**Score:** 7.5']
    settings = {"prompt": "{prompt}|{response}|{answer}|{json}", "options": {"max_tokens": 9}}
    (found,) = graded(tmp_path, judge.reward | settings, "<think>x</think> {answer} Score: 10")
    asked = [{"role": "user", "content": "user: Q {response}|{answer} Score: 10|4|{json}"}]
    body = {"model": "wise", "messages": asked, "temperature": 0, "max_tokens": 9}
    assert (found["reward"], judge.seen) == (0.75, [("/v1/chat/completions", "Bearer open-sesame", body)] * 3)


@pytest.mark.parametrize(
    ("answer", "requests", "values"),
    [
        (500, 3, [500, 3]),
        (401, 1, [401]),
        (302, 1, [302]),
        ("Fine.", 1, ["Score:", "Fine."]),
        ("Score: 11", 1, [11, 10]),
        (None, 1, ["chat completion"]),
    ],
)
def test_a_judge_that_fails_gives_an_error_and_never_a_score(answer, requests, values, judge, tmp_path):
    judge.answers = [answer]
    (found,) = graded(tmp_path, judge.reward, "A")
    assert (found["reward"], len(judge.seen)) == (None, requests)
    assert_names(found["error"], *values)


def test_a_judge_is_tried_by_check_and_its_words_are_feedback(judge, model_of, tmp_path):
    judge.answers = [401, "Say less. Score: 2"]
    recipe = recipe_of("sdpo", tmp_path, model_of, reward=[judge.reward], rollout={"samples_per_prompt": 1})
    with refused("reward.0", 401):
        local.stage(recipe)
    result = local.run(recipe, "train.steps=1")
    assert (result.metrics[1]["reward/mean"], result.metrics[1]["sdpo/feedback"]) == (pytest.approx(0.2), 1)
    loaded = recipe_file.load(str(recipe))
    assert "JUDGE_KEY" in loaded.secret_names and "127.0.0.1" not in str(shareable(loaded.model_dump()))
