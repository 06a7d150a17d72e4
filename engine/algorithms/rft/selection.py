"""Decides which of a prompt's completions rejection sampling trains on."""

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
    """The outcome score, or None if the recipe has no outcome reward. `process` is alike."""
    process: float | None
    failed: bool = False
    sampled: bool = True
    truncated: bool = False
    deciding: float | None = None
    """The score from the reward that the pass mark names."""


def _normalized(scores: Sequence[float | None]) -> list[float]:
    values = [score or 0.0 for score in scores]
    low, high = min(values, default=0), max(values, default=0)
    return [(value - low) / (high - low) if high > low else 0.0 for value in values]


@dataclass
class Selector:
    """Selects for one round, counted from 1, and keeps the statistics that explain an empty selection."""

    settings: RftSettings
    round: int
    mark: PassMark | None = None
    """The mark that makes a completion right if there is no `outcome_threshold`."""
    verdicts: Counter[str] = field(default_factory=Counter)
    _outcomes: list[float] = field(default_factory=list)
    """The scores that were compared with the threshold or the pass mark."""
    _processes: list[float] = field(default_factory=list)
    """The process scores of the right completions."""

    def _threshold(self, thresholds: list[float]) -> float:
        return thresholds[: self.round][-1]

    def __call__(self, group: Sequence[Candidate]) -> list[str]:
        """Give each completion one of `VERDICTS`. If two completions tie, the earlier ranks first."""
        settings = self.settings
        process_threshold = self._threshold(settings.process_threshold)
        verdicts = ["failed" if candidate.failed else "truncated" for candidate in group]
        scored = {
            index: candidate
            for index, candidate in enumerate(group)
            if not candidate.failed and (settings.keep_truncated or not candidate.truncated)
        }
        right = self._right(scored)
        outcomes = _normalized([candidate.outcome for candidate in scored.values()])
        processes = _normalized([candidate.process for candidate in scored.values()])
        ranks = {
            index: 10 * outcome + process
            for index, outcome, process in zip(scored, outcomes, processes, strict=True)
        }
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
            elif process is not None and not process > process_threshold:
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
        process_scores = [group[index].process for index in right]
        self._processes += [score for score in process_scores if score is not None]
        return verdicts

    def _right(self, scored: dict[int, Candidate]) -> set[int]:
        """Return the indices of the right completions. With no outcome reward, all completions are right."""
        outcomes = {
            index: candidate.outcome for index, candidate in scored.items() if candidate.outcome is not None
        }
        if not outcomes:
            return set(scored)
        if thresholds := self.settings.outcome_threshold:
            self._outcomes += outcomes.values()
            return {index for index, score in outcomes.items() if score > self._threshold(thresholds)}
        if self.mark:
            scores = {
                index: candidate.deciding
                for index, candidate in scored.items()
                if candidate.deciding is not None
            }
            self._outcomes += scores.values()
            return {index for index, score in scores.items() if self.mark.is_met(score)}
        average = mean(outcomes.values())  # exact, so that equal scores all reach it
        return {index for index, score in outcomes.items() if score >= average}

    def explain_empty_selection(self) -> tuple[str, str]:
        """Return the cause, with the distribution of the scores, and the fix."""
        counts = ", ".join(f"{self.verdicts[name]} {name}" for name in VERDICTS if self.verdicts[name])
        lines = [f"nothing was selected. Of {self.verdicts.total()} completions: {counts}."]
        if self._outcomes and (thresholds := self.settings.outcome_threshold):
            threshold = self._threshold(thresholds)
            lines.append(f"Outcome scores, which must be above {threshold:g}: {_quartiles(self._outcomes)}")
        elif self._outcomes and self.mark:
            title = f"Scores of the reward {self.mark.reward}, which must be {self.mark}"
            lines.append(f"{title}: {_quartiles(self._outcomes)}")
        if self._processes:
            threshold = self._threshold(self.settings.process_threshold)
            title = f"Process scores of the right completions, which must be above {threshold:g}"
            lines.append(f"{title}: {_quartiles(self._processes)}")
        return "\n".join(lines), self._suggest_fix()

    def _suggest_fix(self) -> str:
        verdicts = self.verdicts
        if verdicts["unpaired"]:
            return 'No prompt had both a right and a wrong completion. Use algorithm.method = "sft".'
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
    names = ("least", "25%", "median", "75%", "most")
    values = np.percentile(scores, range(0, 101, 25))
    return ", ".join(f"{name} {value:.3g}" for name, value in zip(names, values, strict=True))
