"""Three environments on the real OpenEnv server, each under its own path, with room for one session."""

import os
import socket
import sys
from typing import Literal

import pydantic
import uvicorn
from fastapi import FastAPI
from fastapi.responses import RedirectResponse
from fastmcp import FastMCP
from openenv.core import env_server as openenv


class Word(openenv.Action):
    message: str


class Move(openenv.Action):
    direction: Literal["left", "right"]
    steps: int

    @pydantic.field_validator("steps")
    @classmethod
    def is_short(cls, steps):
        if steps > 9:
            raise ValueError("too far")
        return steps


class Reply(openenv.Observation):
    text: str


class Position(openenv.Observation):
    x: int
    hint: str | None = None


class Words(openenv.Environment):
    state = openenv.State()

    def reset(self, seed=None, topic="", greeting=""):
        self.heard = []
        return Reply(text=f"{greeting} {topic} {seed}", metadata={"secret": 7})

    def step(self, action):
        if action.message == "raise":
            raise ValueError("no such word")
        if action.message == "break":
            return Reply(text=None)
        if action.message == "exit":
            os._exit(1)
        self.heard.append(action.message)
        return Reply(text=" ".join(self.heard), reward=len(action.message), done=action.message == "bye")


class Walk(openenv.Environment):
    state = openenv.State()

    def reset(self):
        self.x = 0
        return Position(x=0)

    def step(self, action):
        self.x += action.steps if action.direction == "right" else -action.steps
        return Position(x=self.x, reward=0.5, done=self.x == 3)


class Shop(openenv.MCPEnvironment):
    state = openenv.State()

    def __init__(self):
        tools = FastMCP("shop")

        @tools.tool
        def buy(count: int) -> str:
            """Buy apples."""
            self.apples += count
            return f"{self.apples} apples"

        super().__init__(tools)

    def reset(self):
        self.apples = 0
        return openenv.Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError

    async def step_async(self, action):
        observation = await super().step_async(action)
        if isinstance(action, openenv.CallToolAction) and not observation.error:
            observation.reward = 1
            observation.done = self.apples >= 5
        return observation


app = FastAPI()
app.mount("/words", openenv.create_app(Words, Word, Reply))
app.mount("/walk", openenv.create_app(Walk, Move, Position))
app.mount("/shop", openenv.create_app(Shop, openenv.CallToolAction, openenv.CallToolObservation))
app.get("/moved/schema")(lambda: RedirectResponse("/words/schema"))
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
