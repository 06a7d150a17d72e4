"""The settings of DPO."""

from typing import Literal

from rlctl.config.algorithms.base import Models
from rlctl.config.algorithms.sft import SupervisedSettings
from rlctl.fields import Positive


class DpoSettings(SupervisedSettings):
    """Direct preference optimization on pairs of a chosen and a rejected completion."""

    type: Literal["dpo"]
    beta: Positive = 0.1
    """DPO's beta, which scales the log-probability ratios."""

    implementation = "rlctl.engine.algorithms.supervised:Supervised"
    template = {
        "algorithm": {"beta": 0.1},
        "data": {"train": "pairs.jsonl"},
        "train": {"batch_size": 8, "epochs": 1, "lr": 1e-5},
    }
    template_note = "It needs a file of yours, with the columns prompt, chosen and rejected."
    reads = SupervisedSettings.reads | {"data.rejected_key"}

    @property
    def models(self) -> Models:
        return Models(reference=True)

    @property
    def dpo_beta(self) -> float:
        return self.beta

    @property
    def trains_on_pairs(self) -> bool:
        return True
