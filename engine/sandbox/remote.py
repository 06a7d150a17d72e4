"""A client of a sandbox server: SandboxFusion, or ScaleBox, which also has a route for tests."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from rlctl.config.schema.tool import Sandbox
from rlctl.engine.sandbox import remote_runner, verdicts
from rlctl.engine.sandbox.results import ProgramResult, SandboxDown, Verdict, excerpt, mask_addresses
from rlctl.engine.sandbox.suites import Statements, Streams, Suite
from rlctl.system import http_client
from rlctl.text.display import truncate_at_word

T = TypeVar("T")
_RUN_CODE, _BATCH = "/run_code", "/common_evaluate_batch"
_RUNNER_MODULES = ("results", "values", "bridge", "program")
_GRACE_SECONDS = 60.0


class _Command(msgspec.Struct):
    status: Literal["Finished", "Error", "TimeLimitExceeded"]
    return_code: int | None = None
    stdout: str | None = None
    stderr: str | None = None


class _Run(msgspec.Struct):
    status: Literal["Success", "Failed", "SandboxError"]
    message: str | None = None
    compile_result: _Command | None = None
    run_result: _Command | None = None

    def result(self) -> ProgramResult:
        if self.status == "SandboxError" and self.message == "Total Timeout":  # the program was too slow
            return ProgramResult("", "", 1, "time")
        last = self.run_result or self.compile_result
        if self.status == "SandboxError" or (last and last.status == "Error"):
            raise http_client.RequestFailed(
                f"had an error of its own: {truncate_at_word(self.message or '', 300)}"
            )
        last = last or _Command("Finished")
        status = last.return_code or int(self.status == "Failed")
        limit: Literal["", "time"] = "time" if last.status == "TimeLimitExceeded" else ""
        return ProgramResult(last.stdout or "", last.stderr or "", status, limit)


class _Test(msgspec.Struct):
    passed: bool
    exec_info: _Run | None = None


class _Evaluation(msgspec.Struct):
    tests: list[_Test]


class _NoRoute(SandboxDown):
    """The server does not have this route."""


class RemoteSandbox:
    """Runs programs on a sandbox server. It is thread-safe."""

    name = "a remote sandbox"

    def __init__(self, settings: Sandbox) -> None:
        self._settings, self._poster = settings, http_client.JsonClient(settings.key_secret, settings.retries)
        self._base = (settings.url or "").rstrip("/").removesuffix(_RUN_CODE).removesuffix(_BATCH)
        seconds = settings.timeout_seconds
        self._common = {"language": "python", "compile_timeout": seconds, "run_timeout": seconds}
        self._has_batch_route: bool | None = None
        """The first response decides, so that a later 404 from a proxy cannot change how tests are scored."""

    def close(self) -> None:
        self._poster.closed.set()

    def run(self, code: str, stdin: str = "", *, eager: bool = False) -> ProgramResult:
        body = self._common | {"code": code, "stdin": stdin, "memory_limit_MB": self._settings.memory_mib}
        return self._post(_RUN_CODE, body, self._settings.timeout_seconds, _Run, _Run.result)

    def test(self, code: str, suite: Suite) -> list[Verdict]:
        if self._has_batch_route is not False:
            try:
                outcomes = self._test_in_batches(code, suite)
            except _NoRoute:
                if self._has_batch_route:
                    raise
                self._has_batch_route = False
            else:
                self._has_batch_route = True
                return outcomes
        return self._test_as_programs(code, suite)

    def _test_as_programs(self, code: str, suite: Suite) -> list[Verdict]:
        """Run tests through `/run_code` alone, with the same verdicts as in the local sandbox."""
        if isinstance(suite, Streams):
            return verdicts.of_streams(suite, lambda stdin: self.run(code, stdin))
        runner, sources = _runner_sources()
        tests = {"takes": suite.takes, "steps": [(step.source, step.is_test) for step in suite.steps]}
        result = self.run(f"{runner}\nmain({sources!a}, {code!a})\n", json.dumps(tests))
        _, ready, printed = result.stdout.partition(remote_runner.READY)
        if not ready and result.limit != "time":  # a server may drop the output of a program that it kills
            cause = result.failure or "it printed nothing"
            raise SandboxDown(
                f"the test runner, which needs Python 3.10, did not start on the server: {cause}"
            )
        try:
            return verdicts.of_statements(suite, result, ProgramResult(printed, "", 0))
        except ValueError:
            raise SandboxDown("the server changed the test runner's output") from None

    def _test_in_batches(self, code: str, suite: Suite) -> list[Verdict]:
        """Use ScaleBox's route. It gives `assert` cases one verdict, so Python tests are sent one by one."""
        if suite.cases:
            is_single = suite.cases["type"] == "assert"
            return self._evaluate(code, suite.cases, ["the tests"] if is_single else suite.names)
        assert isinstance(suite, Statements)
        setup, outcomes = [f"{alias} = {name}" for alias, name in suite.takes.items()], list[Verdict]()
        for step in suite.steps:
            if not step.is_test:
                setup.append(step.source)
                continue
            source = "\n".join([*setup, step.source, "def check(candidate): pass", ""])
            cases = {
                "type": "assert",
                "test": source,
                "entry_point": next(iter(suite.takes.values()), "None"),
            }
            outcomes += self._evaluate(code, cases, [suite.names[len(outcomes)]])
        return outcomes

    def _evaluate(self, code: str, cases: dict[str, Any], names: list[str]) -> list[Verdict]:
        def read(evaluation: _Evaluation) -> list[Verdict]:
            if not evaluation.tests:
                raise http_client.RequestFailed("ran no test")
            outcomes = [_verdict(*pair) for pair in zip(names, evaluation.tests, strict=False)]
            return outcomes + [Verdict(name, "it was not run") for name in names[len(outcomes) :]]

        seconds = self._settings.timeout_seconds * len(names)
        config = {
            "provided_data": {"test_cases": cases},
            "extra": {"run_all_cases": True, "total_timeout": seconds},
        }
        body = {"completion": f"```python\n{code}\n```", "config": self._common | config}
        return self._post(_BATCH, body, seconds, _Evaluation, read)

    def _post(self, route: str, body: object, seconds: float, schema: Any, read: Callable[[Any], T]) -> T:
        def parse(data: bytes) -> T:
            try:
                return read(msgspec.json.decode(data, type=schema))
            except msgspec.DecodeError as error:
                raise http_client.RequestFailed(f"gave an answer of another shape ({error})") from None

        try:
            return self._poster.post(self._base + route, body, seconds + _GRACE_SECONDS, parse)
        except http_client.RequestFailed as error:
            failure = _NoRoute if error.status in (404, 405) else SandboxDown
            raise failure(f"the server {error}") from None


@functools.cache
def _runner_sources() -> tuple[str, dict[str, str]]:
    """Return the source of `remote_runner.py`, and the source of each module that it loads."""

    def source(name: str) -> str:
        return Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")

    return source("remote_runner"), {name: source(name) for name in _RUNNER_MODULES}


def _verdict(name: str, test: _Test) -> Verdict:
    if test.passed:
        return Verdict(name, None)
    result = test.exec_info.result() if test.exec_info else ProgramResult("", "", 0)
    return Verdict(
        name, result.failure or f"got {excerpt(mask_addresses(result.stdout))!r}", result.limit == "time"
    )
