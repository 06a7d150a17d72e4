"""An operation for which torch has no deterministic kernel."""

import torch

from rlctl.engine.trainer.trainer import Trainer
from rlctl.errors import RlctlError
from tests.support import local
from tests.support.recipes import write_recipe
from tests.support.refusals import refused


def test_the_operation_is_named_with_the_key_that_allows_it(model, tmp_path, monkeypatch):
    def put(*_):
        before = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(True)
        try:
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        finally:
            torch.use_deterministic_algorithms(before)

    monkeypatch.setattr(Trainer, "train", put)
    with refused("train.deterministic", "put_", "train.deterministic = false", kind=RlctlError):
        local.run(write_recipe(tmp_path, model))
