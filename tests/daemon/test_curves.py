"""Curves and totals from summed-up blocks, against the same from every point."""

import math
import random
from statistics import fmean

import pytest

from benchmarks.stage import Stage
from rlctl.daemon.store import curves
from rlctl.run import events
from rlctl.system.paths import Home


def test_blocks_agree_with_the_points_after_a_rewind_and_in_a_fork(plan, tmp_path):
    chance, stage = random.Random(1), Stage(Home(tmp_path / "home"), plan)
    points = {}

    def steps(first, last):
        yield events.Rewind(first)
        for step in range(first, last + 1):
            points[step] = chance.choices([chance.random(), math.nan, math.inf], [50, 1, 1])[0]
            yield events.Metrics(step, {"loss": points[step], "time/step": step})

    for run in ("parent", "fork"):
        stage.queue(run)
    stage.attempt("parent", steps(1, 700))
    stage.attempt("parent", steps(300, 650))
    stage.store.inherit_history("fork", "parent", 500)
    db = stage.store.db
    assert curves.metric_names(db, "fork") == ["loss", "time/step"]
    for run, newest in (("parent", 650), ("fork", 500)):
        for first, last, wanted, width in [
            (0, 700, 3, 256),
            (0, 700, 11, 64),
            (290, 330, 30, 2),
            (5, 9, 9, 1),
        ]:
            curve, bins = curves.curve(db, run, "loss", first, last, wanted), {}
            for step in (
                step for step in range(1, newest + 1) if first // width <= step // width <= last // width
            ):
                bins.setdefault(step // width, []).append(step)
            finite = [
                [points[step] for step in members if math.isfinite(points[step])] for members in bins.values()
            ]
            assert (curve.width, curve.first) == (width, [members[0] for members in bins.values()])
            assert curve.mean == pytest.approx([fmean(values) if values else None for values in finite])
            assert curve.high == [max(values, default=None) for values in finite]
            assert curve.not_finite == [len(a) - len(b) for a, b in zip(bins.values(), finite, strict=True)]
        for after in (-1, 63, 64, 100, 499, 645):
            assert curves.total(db, run, "time/step", after) == sum(range(after + 1, newest + 1))
