"""Collectives between steps, such as the one that averages a loss after the optimizer."""

from __future__ import annotations

import numpy as np

from otel_gpu.kinds import OPEN, Flag, SpanType
from otel_gpu.output.steps import StepRows
from otel_gpu.pipeline import intervals
from otel_gpu.pipeline.release import Release
from otel_gpu.table import Ints, Mask


class Gaps:
    def __init__(self) -> None:
        self._last_end = OPEN  # what comes before the first step is setting up
        self._since = np.zeros((2, 1), np.int64)  # on the host and on the device, since that step

    def measure(self, release: Release, outside: Mask, steps: StepRows) -> None:
        """Set `waited_before`, given which scopes are in no step or call."""
        scopes, work = release.scopes, release.work
        rows = np.flatnonzero(steps.type == SpanType.STEP)
        calls = outside & (scopes.type == SpanType.COLLECTIVE) & (scopes.flags & Flag.DETACHED == 0)
        calls &= ~release.ghost
        kernels = np.flatnonzero(work.collective)
        kernels = kernels[outside[release.owner[kernels]]]
        low, high = np.append(self._last_end, steps.end[rows]), np.append(steps.start[rows], OPEN)

        def by_gap(asked: Ints, start: Ints, end: Ints) -> Ints:
            gap = np.searchsorted(high, asked, "right")
            chosen = np.flatnonzero(asked >= low[gap])
            chosen = chosen[np.argsort(start[chosen], kind="stable")]
            return intervals.union_by(gap[chosen], start[chosen], end[chosen], len(high))

        waits = np.zeros((2, len(high)), np.int64)
        if calls.any():
            waits[0] = by_gap(scopes.start[calls], scopes.start[calls], scopes.end[calls])
        if len(kernels):
            waits[1] = by_gap(work.launched[kernels], work.start[kernels], work.end[kernels])
        waits[:, :1] += self._since
        self._last_end, self._since = int(low[-1]), waits[:, -1:]
        # A NCCL call returns at once, and its kernel does the waiting.
        steps.waited_before[rows] = waits.max(axis=0)[:-1]
