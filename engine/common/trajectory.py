"""What passes between the driver and its workers: keys, requests and trajectories."""

import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from rlctl.config.schema.sampling import Sampling
from rlctl.run.events import AgentCall, Observation, Segment, VersionChange

T = TypeVar("T")
Finish = Literal["stop", "length", "interrupted"]
Floats = NDArray[np.float32]
Messages = list[dict[str, Any]]


def keyed_bits(count: int, *key: object) -> NDArray[np.uint64]:
    """Return random bits that depend on the key alone. NumPy keeps a bit generator's stream stable."""
    digest = hashlib.blake2b(json.dumps(key).encode(), digest_size=16).digest()
    return np.random.Philox(key=int.from_bytes(digest, "little")).random_raw(count)


class Key(NamedTuple):
    """Names one completion, and decides its randomness."""

    seed: int
    purpose: str
    """`train`, `evaluate` or `probe`; in self-play, a task type and role."""
    step: int
    round: int = 0
    prompt: int = 0
    """The prompt's place in its round."""
    sample: int = 0
    turn: int = 0
    """The turn's number in its episode. For an agent's call, a hash of its content and its repeat count."""

    @property
    def episode(self) -> "Key":
        """The key that all turns of an episode share."""
        return self._replace(turn=0)

    def uniforms(self, count: int) -> Floats:
        """Return a number in [0, 1) for each position of the completion."""
        return (keyed_bits(count, *self) >> np.uint64(40)).astype(np.float32) / np.float32(2**24)


@dataclass(frozen=True)
class Request:
    key: Key
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    model: str = "policy"
    may_continue: bool = False
    """Whether another turn may follow, whose prompt begins with this prompt and its completion."""
    alone: bool = False
    """Whether its arrival depends on timing, so that a sampler that is not batch-invariant runs it alone."""
    position: int = 0
    """How many of the prompt's last tokens were sampled with this key, if a completion comes in chunks."""
    stop: tuple[str, ...] = ()
    """The completion ends with the token that completes one of these strings."""
    resumed: list[int] = field(default_factory=list)
    """The tokens that the completion had when a weight sync interrupted it. They count towards `max_tokens`,
    and the sampler returns only the tokens after them."""

    @property
    def continuation(self) -> "Request":
        """The same request, with the resumed tokens moved to the prompt."""
        count = len(self.resumed)
        limit, position = self.max_tokens - count, self.position + count
        return replace(
            self, prompt=self.prompt + self.resumed, max_tokens=limit, position=position, resumed=[]
        )

    @property
    def uniforms(self) -> Floats:
        return self.key.uniforms(self.position + self.max_tokens)[self.position :]


class DraftCounts(NamedTuple):
    """The draft tokens of speculative decoding, and how many of them were accepted."""

    drafted: int = 0
    accepted: int = 0

    def plus(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(self.drafted + other.drafted, self.accepted + other.accepted)


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    """The generated tokens, with the stop token if there was one."""
    logprobs: Floats
    entropy: Floats
    finish: Finish
    """Only `SamplerPool` sees an interrupted completion, which it then resumes."""
    prefilled: int = 0
    """The tokens prefilled for it. A prompt that a group shares counts for only one of the completions."""
    version: int | None = None
    """The first token's weight version, as the number of steps trained. The driver fills this in."""
    drafts: DraftCounts = field(default_factory=DraftCounts)
    """The native sampler's drafts for it. A server counts its drafts for all completions together."""
    version_changes: list[VersionChange] = field(default_factory=list)

    @staticmethod
    def not_begun() -> "Completion":
        """Return a completion that was interrupted before its first token."""
        return Completion([], np.zeros(0, np.float32), np.zeros(0, np.float32), "interrupted")

    @property
    def segment(self) -> Segment:
        return Segment("model", self.tokens, self.version, self.version_changes)

    def stopped_at(self, length: int) -> "Completion":
        """Return the completion as it is if it stops after so many tokens."""
        logprobs, entropy = self.logprobs[:length], self.entropy[:length]
        changes = [change for change in self.version_changes if change.start < length]
        cut = replace(self, tokens=self.tokens[:length], logprobs=logprobs, entropy=entropy, finish="stop")
        return replace(cut, version_changes=changes)

    def followed_by(self, rest: "Completion") -> "Completion":
        """Join two parts of a completion. Each token keeps its weight version."""
        version = self.version if self.tokens else rest.version
        changes = [*self.version_changes]
        latest = changes[-1].version if changes else version
        if rest.tokens and rest.version is not None and rest.version != latest:
            changes.append(VersionChange(len(self.tokens), rest.version))
        changes += [VersionChange(len(self.tokens) + at.start, at.version) for at in rest.version_changes]
        return Completion(
            self.tokens + rest.tokens,
            np.concatenate([self.logprobs, rest.logprobs]),
            np.concatenate([self.entropy, rest.entropy]),
            rest.finish,
            self.prefilled + rest.prefilled,
            version,
            self.drafts.plus(rest.drafts),
            changes,
        )


Sample = Callable[[Request], Awaitable[Completion]]


@dataclass(frozen=True)
class AgentRecord:
    """What an agent's episode has beside its tokens."""

    calls: list[AgentCall]
    last_completion: str
    last_completion_tokens: int
    first_messages: Messages
    """The texts of the first call's messages, without tool calls and their results."""
    conversations: list[str]
    """For each sequence, its `messages` and any `tools`, as in a row for SFT. Each is JSON text, since a
    call may have an integer that is too large for MessagePack."""


@dataclass(frozen=True)
class Trajectory:
    """An episode as token ids: a prompt, then what followed. Only the model's own tokens are trained on.

    An agent's episode has any number of sequences, each of which begins with a prompt segment. Workers get
    only single sequences.
    """

    key: Key
    segments: list[Segment]
    finish: str
    arrays: dict[str, Floats] = field(default_factory=dict)
    """Named values, one for each of the model's tokens."""
    text: str = ""
    """The response, as `Renderer.completion_text` decodes it."""
    teacher: str = ""
    """The model that a loss compares the policy with."""
    teacher_prompt: list[int] | None = None
    """What the teacher reads in place of the prompt."""
    tied: bool = False
    """Whether a loss needs this trajectory in one micro-batch with the trajectory before it."""
    counts: dict[str, int] = field(default_factory=dict)
    """What happened in an episode with tools, by the names of metrics."""
    observations: list[Observation] = field(default_factory=list)
    earned: float = 0.0
    """The reward from the episode's environment and tools."""
    tool_rewards: list[float] = field(default_factory=list)
    error: str | None = None
    """Why the episode cannot be rewarded, through no fault of the model's."""
    agent: AgentRecord | None = None

    @property
    def sequences(self) -> list["Trajectory"]:
        """Split the episode into its sequences, each with its part of the arrays."""
        if not self.agent:  # a supervised example has a prompt segment for each of the user's turns
            return [self]
        starts = [index for index, segment in enumerate(self.segments) if segment.role == "prompt"]
        sequences = []
        offset = 0
        for start, end in pairwise([*starts, len(self.segments)]):
            sequence = Trajectory(self.key, self.segments[start:end], self.finish, teacher=self.teacher)
            count = sequence.sampled_count
            arrays = {name: values[offset : offset + count] for name, values in self.arrays.items()}
            sequences.append(replace(sequence, arrays=arrays))
            offset += count
        return sequences

    @property
    def final_text(self) -> str:
        """The text that rewards read: the response, or an agent's last completion."""
        return self.agent.last_completion if self.agent else self.text

    @property
    def prompt(self) -> list[int]:
        return self.segments[0].tokens

    @property
    def response(self) -> list[int]:
        """Everything after the prompt."""
        return list(chain.from_iterable(segment.tokens for segment in self.segments[1:]))

    @property
    def sampled(self) -> NDArray[np.bool_]:
        """Which tokens of the response are the model's."""
        rest = self.segments[1:]
        return np.repeat([part.role == "model" for part in rest], [len(part.tokens) for part in rest])

    @property
    def sampled_tokens(self) -> list[int]:
        return [token for segment in self.segments if segment.role == "model" for token in segment.tokens]

    @property
    def sampled_count(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments if segment.role == "model")

    @property
    def versions(self) -> NDArray[np.int64]:
        """The weight version of each of the model's tokens, which the policy must have sampled."""
        versions = [np.zeros(0, np.int64)]
        for segment in self.segments:
            if segment.role == "model":
                versions.append(np.full(len(segment.tokens), segment.version, np.int64))
                for change in segment.version_changes:
                    versions[-1][change.start :] = change.version
        return np.concatenate(versions)

    @property
    def response_length(self) -> int:
        if self.agent:  # each of its prompt segments begins a sequence
            return sum(len(segment.tokens) for segment in self.segments if segment.role != "prompt")
        return sum(len(segment.tokens) for segment in self.segments[1:])

    @property
    def packed_arrays(self) -> dict[str, bytes]:
        return {name: values.astype("<f4").tobytes() for name, values in self.arrays.items()}

    def with_arrays(self, **arrays: Floats | float) -> "Trajectory":
        """Return a copy with more arrays. A single number stands for every token."""
        full = {name: np.full(self.sampled_count, value, np.float32) for name, value in arrays.items()}
        return replace(self, arrays=self.arrays | full)


def pack(value: object) -> bytes:
    """Serialize a value that may hold trajectories."""
    return msgspec.msgpack.encode(value, enc_hook=lambda array: array.astype("<f4").tobytes())


def unpack(data: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=lambda _, array: np.frombuffer(array, "<f4"))
