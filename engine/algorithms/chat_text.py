"""Conversions between messages, tokens and text, for algorithms that build prompts or read completions."""

from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common.trajectory import Messages, Trajectory
from rlctl.engine.data.prompts import Prompt
from rlctl.rewards.types import RewardInput
from rlctl.run.events import TRUNCATED_FINISHES


class ChatText:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self.decode = renderer.decode
        self.completion_text = renderer.completion_text
        self.escape_special_tokens = renderer.escape_special_tokens

    def render(self, messages: Messages, prompt: Prompt) -> list[int] | None:
        """Tokenize messages with a prompt's tools. Return None if the chat template rejects them."""
        try:
            return self._renderer(messages, prompt.tools)
        except Exception:  # a template can raise anything
            return None


def reward_input(prompt: Prompt, trajectory: Trajectory) -> RewardInput:
    """Describe a completion in the form that rewards read."""
    truth = prompt.truth
    turns = trajectory.counts.get("episode/turns")
    if turns and isinstance(truth.extra_info, dict):  # verl's names; verl counts the prompt as a turn
        episode_info = {"num_turns": 2 * turns, "tool_rewards": trajectory.tool_rewards}
        truth = truth._replace(extra_info=truth.extra_info | episode_info)
    return RewardInput(
        trajectory.final_text,
        truth,
        trajectory.agent.last_completion_tokens if trajectory.agent else trajectory.response_length,
        finished=trajectory.finish not in TRUNCATED_FINISHES,
        messages=prompt.messages,
        last_turn=max((observation.end for observation in trajectory.observations), default=0),
        earned=trajectory.earned,
        origin=prompt.origin,
    )
