"""The tables of a recipe, and the properties that do not depend on its algorithm."""

from typing import Annotated

from pydantic import Field

from rlctl.config.schema.agent import Agent
from rlctl.config.schema.checkpoint import Checkpoint
from rlctl.config.schema.data import Data
from rlctl.config.schema.env import Env
from rlctl.config.schema.eval import Eval
from rlctl.config.schema.guard import Guard
from rlctl.config.schema.lora import Lora
from rlctl.config.schema.model import Model
from rlctl.config.schema.notify import Notify
from rlctl.config.schema.plugin import Plugin
from rlctl.config.schema.recovery import Recovery
from rlctl.config.schema.resources import Resources
from rlctl.config.schema.rollout import Rollout
from rlctl.config.schema.sampling import Sampling
from rlctl.config.schema.sft_warmup import SftWarmup
from rlctl.config.schema.teacher import Teacher
from rlctl.config.schema.tool import Episode, Sandbox, Tool
from rlctl.config.schema.tracking import WANDB_KEY, Tracking
from rlctl.config.schema.train import Train
from rlctl.fields import Table, name_pattern
from rlctl.rewards.model import ModelReward
from rlctl.rewards.registry import Reward
from rlctl.system.remote.variables import credential_names
from rlctl.text.urls import url_scheme


class BaseRecipe(Table):
    """A recipe as an algorithm's rules see it. `Recipe` gives `algorithm` its type."""

    name: Annotated[str, *name_pattern(r"^\w[\w.+-]{0,63}$")] = "run"
    """The run's name: up to 64 letters, digits and `._+-`. The default is the recipe file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1
    """The seed for the order of the rows and for every sampled token."""
    model: Model
    data: Data = Data()
    algorithm: Table
    plugin: Plugin = Plugin()
    teacher: list[Teacher] = []
    rollout: Rollout = Rollout()
    reward: list[Reward] = []
    train: Train = Train()
    lora: Lora = Lora()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    agent: Agent = Agent()
    tool: list[Tool] = []
    episode: Episode = Episode()
    sandbox: Sandbox = Sandbox()
    priming: SftWarmup = SftWarmup()
    guard: list[Guard] = []
    recovery: Recovery = Recovery()
    notify: Notify = Notify()
    tracking: Tracking = Tracking()
    resources: Resources = Resources()
    env: Env = Env()

    @property
    def steps(self) -> int:
        """The run's length, once epochs have been turned into steps. For `rft`, 0 means no cap."""
        return self.train.steps or 0

    @property
    def sft_warmup_steps(self) -> int:
        return self.priming.steps if self.priming.data else 0

    @property
    def is_deterministic(self) -> bool:
        """`train.deterministic`, with `auto` resolved for the accelerator."""
        if self.train.deterministic == "auto":
            return self.resources.accelerator == "gpu" and self.rollout.true_on_policy is not False
        return self.train.deterministic

    @property
    def eval_sampling(self) -> Sampling:
        """The sampling settings of `[eval]`, with those of `[rollout]` where it has none."""
        given = self.eval.model_dump(include=set(Sampling._fields), exclude_none=True)
        return self.rollout.sampling._replace(**given)

    @property
    def eval_response_tokens(self) -> int:
        return self.eval.max_response_tokens or self.rollout.max_response_tokens

    @property
    def longest_response_tokens(self) -> int:
        """The longest completion, in training or in evaluation."""
        return max(self.rollout.max_response_tokens, self.eval_response_tokens if self.evaluates else 0)

    @property
    def has_environment(self) -> bool:
        return any(tool.type == "environment" for tool in self.tool)

    @property
    def has_agent(self) -> bool:
        return bool(self.agent.command or self.agent.path)

    @property
    def makes_own_tasks(self) -> bool:
        """Whether an environment or an agent makes an episode's prompt, from a row or from a seed alone."""
        return self.has_environment or self.has_agent

    @property
    def evaluates(self) -> bool:
        """Whether the run has held-out prompts: from `data.eval` or, with no data at all, from seeds."""
        from_seeds = self.makes_own_tasks and not self.data.train and self.eval.max_prompts
        return bool(self.data.eval or from_seeds)

    @property
    def plays_episodes(self) -> bool:
        """Whether a completion can be followed by another turn."""
        return bool(self.tool) or self.has_agent

    @property
    def reward_names(self) -> list[str]:
        return [reward.name or reward.type for reward in self.reward]

    @property
    def teachers(self) -> dict[str, Teacher]:
        """The teachers, by their place in the recipe, such as `teacher.0`."""
        return {f"teacher.{index}": teacher for index, teacher in enumerate(self.teacher)}

    @property
    def scorers(self) -> dict[str, Teacher | ModelReward]:
        """The teachers and reward models, by their place in the recipe."""
        scorers: dict[str, Teacher | ModelReward] = dict(self.teachers)
        for index, reward in enumerate(self.reward):
            if isinstance(reward, ModelReward):
                scorers[f"reward.{index}"] = reward
        return scorers

    @property
    def secret_names(self) -> list[str]:
        """The environment variables that are forwarded to the run, and redacted from its records."""
        return self.named_secrets + credential_names(self.store_schemes)

    @property
    def named_secrets(self) -> list[str]:
        """The secrets that the user's code gets. A store's credentials are among them only if named."""
        names = [*self.env.secrets, self.notify.webhook_secret, self.sandbox.key_secret]
        names += [name for reward in self.reward for name in reward.secret_names]
        names += [tool.key_secret for tool in self.tool if tool.type == "environment" or tool.type == "mcp"]
        if self.tracking.uses_wandb_server:
            names.append(WANDB_KEY)
        return [name for name in names if name]

    @property
    def store_schemes(self) -> list[str]:
        """The schemes of the URLs among the recipe's data, models and mirror, such as `s3`."""
        paths = [*self.data.train, *self.data.eval_entries, *self.priming.data, self.checkpoint.mirror or ""]
        paths += [getattr(self.algorithm, "seed_tasks", None) or "", self.rollout.draft_model or ""]
        paths += [self.model.path, self.model.base or "", *(scorer.path for scorer in self.scorers.values())]
        return sorted(set(filter(None, map(url_scheme, paths))))

    def teacher_of(self, columns: dict[str, str]) -> str | None:
        """The name of the teacher for a row with these columns."""
        for name, teacher in self.teachers.items():
            if not teacher.key or columns[self.data.teacher_key] in teacher.key:
                return name
        return None
