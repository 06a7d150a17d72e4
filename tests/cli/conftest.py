from tests.support.cli import no_runs_left  # noqa: F401
