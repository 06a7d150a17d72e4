"""Which of a prompt's completions rejection sampling trains on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import NamedTuple

import numpy as np

from rlctl.config.algorithms.rft import RftSettings
from rlctl.engine.algorithms.success import PassMark

VERDICTS = (
    "selected",
    "rejected",
    "outranked",
    "duplicate",
    "easy",
    "unpaired",
    "doubtful",
    "wrong",
    "truncated",
    "failed",
)


class Candidate(NamedTuple):
    text: str
    outcome: float | None
    """None where the recipe has no such score."""
    process: float | None
    failed: bool = False
    sampled: bool = True
    truncated: bool = False
    deciding: float | None = None
    """The score from the reward that the pass mark names."""


def _normalised(scores: Sequence[float | None]) -> list[float]:
    values = [score or 0.0 for score in scores]
    low, high = min(values, default=0), max(values, default=0)
    return [(value - low) / (high - low) if high > low else 0.0 for value in values]


@dataclass
class Selector:
    """For one round, counted from 1. It keeps an account of what it has seen."""

    settings: RftSettings
    round: int
    mark: PassMark | None = None
    """What makes a completion right where there is no `outcome_threshold`."""
    verdicts: Counter[str] = field(default_factory=Counter)
    _outcomes: list[float] = field(default_factory=list)
    """The scores that were held against the threshold or the pass mark."""
    _processes: list[float] = field(default_factory=list)
    """Of the right completions."""

    def _of_this_round(self, thresholds: list[float]) -> float:
        return thresholds[: self.round][-1]

    def __call__(self, group: Sequence[Candidate]) -> list[str]:
        """One of `VERDICTS` for each. Of two that rank alike, the earlier comes first."""
        settings, least_process = self.settings, self._of_this_round(self.settings.process_threshold)
        verdicts = ["failed" if candidate.failed else "truncated" for candidate in group]
        scored = {
            index: candidate
            for index, candidate in enumerate(group)
            if not candidate.failed and (settings.keep_truncated or not candidate.truncated)
        }
        right = self._right(scored)
        outcomes = _normalised([candidate.outcome for candidate in scored.values()])
        processes = _normalised([candidate.process for candidate in scored.values()])
        ranks = {index: 10 * a + b for index, a, b in zip(scored, outcomes, processes, strict=True)}
        sampled = {
            index for index, candidate in enumerate(group) if candidate.sampled and not candidate.failed
        }
        too_easy = bool(sampled) and len(sampled & right) / len(sampled) > settings.max_solve_rate

        seen = set()
        ranked = sorted(ranks, key=lambda index: -ranks[index])
        for index in ranked:
            text, process = group[index].text.strip(), group[index].process
            if index not in right:
                verdicts[index] = "wrong"
            elif process is not None and not process > least_process:
                verdicts[index] = "doubtful"
            elif too_easy or text in seen:
                verdicts[index] = "easy" if too_easy else "duplicate"
            else:
                seen.add(text)
                verdicts[index] = "selected" if len(seen) <= settings.keep_per_prompt else "outranked"
        if settings.method == "dpo" and seen:
            # A noisy reward can judge a text both ways.
            correct = {group[index].text.strip() for index in right}
            if wrong := [index for index in ranked if group[index].text.strip() not in correct]:
                verdicts[wrong[-1]] = "rejected"
            else:
                verdicts = ["unpaired" if verdict == "selected" else verdict for verdict in verdicts]

        self.verdicts.update(verdicts)
        self._processes += [score for index in right if (score := group[index].process) is not None]
        return verdicts

    def _right(self, scored: dict[int, Candidate]) -> set[int]:
        """The indices of the right completions. With no outcome reward, all are right."""
        outcomes = {index: found.outcome for index, found in scored.items() if found.outcome is not None}
        if not outcomes:
            return set(scored)
        if thresholds := self.settings.outcome_threshold:
            self._outcomes += outcomes.values()
            return {index for index, score in outcomes.items() if score > self._of_this_round(thresholds)}
        if self.mark:
            scores = {index: found.deciding for index, found in scored.items() if found.deciding is not None}
            self._outcomes += scores.values()
            return {index for index, score in scores.items() if self.mark.is_met(score)}
        average = mean(outcomes.values())  # exact, so that equal scores all reach it
        return {index for index, score in outcomes.items() if score >= average}

    def why_nothing(self) -> tuple[str, str]:
        """The cause, with the distribution of the scores, and the fix."""
        counts = ", ".join(f"{self.verdicts[name]} {name}" for name in VERDICTS if self.verdicts[name])
        lines = [f"nothing was selected. Of {self.verdicts.total()} replies: {counts}."]
        if self._outcomes and (thresholds := self.settings.outcome_threshold):
            least = self._of_this_round(thresholds)
            lines.append(f"Outcome scores, which must be above {least:g}: {_quartiles(self._outcomes)}")
        elif self._outcomes and self.mark:
            title = f"Scores of the reward {self.mark.reward}, which must be {self.mark}"
            lines.append(f"{title}: {_quartiles(self._outcomes)}")
        if self._processes:
            least = self._of_this_round(self.settings.process_threshold)
            title = f"Process scores of the right replies, which must be above {least:g}"
            lines.append(f"{title}: {_quartiles(self._processes)}")
        return "\n".join(lines), self._fix()

    def _fix(self) -> str:
        verdicts = self.verdicts
        if verdicts["unpaired"]:
            return 'No prompt had both a right and a wrong reply. Use algorithm.method = "sft".'
        if verdicts["easy"] or verdicts["doubtful"]:
            key = "max_solve_rate" if verdicts["easy"] else "process_threshold"
        else:
            key = "outcome_threshold"
        fixes = ["See `rlctl samples RUN`."]
        if verdicts["truncated"]:
            fixes.append("To let more completions finish, submit with a higher rollout.max_response_tokens.")
        if verdicts["easy"] or verdicts["doubtful"] or verdicts["wrong"]:
            fixes.append(f"To select from them again: `rlctl resume RUN --set algorithm.{key}=X`.")
        return " ".join(fixes)


def _quartiles(scores: list[float]) -> str:
    names, values = ("least", "25%", "median", "75%", "most"), np.percentile(scores, range(0, 101, 25))
    return ", ".join(f"{name} {value:.3g}" for name, value in zip(names, values, strict=True))
