"""The registry of reward types.

To add a type, subclass `FunctionReward` in a new file, as `exact.py` does, and list the class in `Reward`.
"""

from typing import Annotated

from pydantic import Field

from rlctl.rewards.choice import ChoiceReward
from rlctl.rewards.code import CodeReward
from rlctl.rewards.episode import AgentReward, EnvironmentReward
from rlctl.rewards.exact import ExactReward
from rlctl.rewards.gym import GymReward
from rlctl.rewards.judge import JudgeReward
from rlctl.rewards.length import LengthReward
from rlctl.rewards.math import MathReward
from rlctl.rewards.model import ClassifierReward, ProcessReward
from rlctl.rewards.python import PythonReward
from rlctl.rewards.regex import RegexReward
from rlctl.rewards.swift_builtin import SwiftReward
from rlctl.rewards.trl_builtin import TrlReward

Reward = Annotated[
    MathReward
    | ExactReward
    | ChoiceReward
    | RegexReward
    | LengthReward
    | PythonReward
    | TrlReward
    | SwiftReward
    | CodeReward
    | GymReward
    | EnvironmentReward
    | AgentReward
    | ClassifierReward
    | ProcessReward
    | JudgeReward,
    Field(discriminator="type"),
]
