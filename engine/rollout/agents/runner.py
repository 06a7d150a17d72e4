"""Plays an episode by running the user's agent against the endpoint."""

import asyncio
from dataclasses import replace

from rlctl.config.recipe import Recipe
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common.trajectory import Request, Sample, Trajectory
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.rollout.agents.chat_model import ChatModel
from rlctl.engine.rollout.agents.episode import AgentEpisode, TooManyRefusals
from rlctl.engine.rollout.agents.processes import AgentExit, AgentKilled, AgentProcesses
from rlctl.engine.rollout.agents.sequences import as_trajectory
from rlctl.engine.rollout.episodes import environment_seed

_TRIES = 3


class AgentRunner:
    def __init__(self, recipe: Recipe, agents: AgentProcesses, renderer: Renderer, sample: Sample) -> None:
        self._agents, self._renderer = agents, renderer
        self._max_calls = recipe.agent.max_calls
        self._models = {
            limit: ChatModel(renderer, sample, recipe.data.max_prompt_tokens + limit, limit, agents.redact)
            for limit in (recipe.rollout.max_response_tokens, recipe.eval_response_tokens)
        }
        """The model that answers an episode's calls, by the episode's limit on a completion's tokens."""

    async def play(self, prompt: Prompt, request: Request) -> tuple[Prompt, Trajectory]:
        """Play an episode. The prompt is returned with the tokens of the episode's first sequence."""
        for _ in range(_TRIES):
            episode = AgentEpisode(self._models[request.max_tokens], request, self._max_calls)
            try:
                outcome = await self._run(prompt, environment_seed(prompt, request.key), episode)
                break
            except AgentKilled as kill:  # a replay has the same keys, and so gets the same completions
                outcome = AgentExit(None, str(kill))
            finally:
                turns = episode.close()
        trajectory = as_trajectory(request.key, turns, episode.refusals, self._renderer, self._agents.redact)
        error = outcome.error or (None if turns else "the agent received no completion")
        finish = "error" if error else "turns" if episode.hit_limit else trajectory.finish
        counts = trajectory.counts | {"episode/turn_limit": int(episode.hit_limit)}
        trajectory = replace(
            trajectory, finish=finish, counts=counts, earned=outcome.reward or 0.0, error=error
        )
        return prompt.as_played(trajectory), trajectory

    async def _run(self, prompt: Prompt, seed: int, episode: AgentEpisode) -> AgentExit:
        """Run the agent until it ends, or until its episode fails."""
        agent = asyncio.create_task(self._agents.run(prompt.fields, seed, episode))
        episode.failure.add_done_callback(lambda _: agent.cancel())
        try:
            await asyncio.wait([agent])
        finally:
            if agent.cancel():
                await asyncio.wait([agent])
        if not episode.failure.done():
            return agent.result()
        error = episode.failure.result()
        if isinstance(error, TooManyRefusals):
            return AgentExit(None, self._agents.redact(str(error)))
        raise error
