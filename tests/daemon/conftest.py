import pytest

from tests.support.local import plan_of
from tests.support.recipes import write_recipe


@pytest.fixture(scope="session")
def plan(model, tmp_path_factory):
    """The plan of a small recipe, for made-up runs."""
    return plan_of(write_recipe(tmp_path_factory.mktemp("plan"), model))
