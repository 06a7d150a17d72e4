from tests.support.cli import cold_rlctl, no_runs_left  # noqa: F401
