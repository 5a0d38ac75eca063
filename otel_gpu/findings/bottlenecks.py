"""What holds steps back, step after step: data, launches, synchronisation or communication."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from otel_gpu.conventions import attributes as names
from otel_gpu.conventions import findings as evidence
from otel_gpu.findings import words
from otel_gpu.findings.review import Found, Review, on_rank
from otel_gpu.findings.stalls import Stalls
from otel_gpu.kinds import UNKNOWN, SpanType
from otel_gpu.output.steps import StepRows
from otel_gpu.table import Column, Ints

# The first steps of a live job load libraries, start workers and tune kernels.
WARM_UP_STEPS = 3
_WINDOW_STEPS, _WINDOW_NS = 20, 5 * 10**9
_FEWEST_STEPS, _LONG_WINDOW_NS = 5, 60 * 10**9
# A window holds every figure of every step, so one of very short steps is judged early.
_MOST_STEPS = 4096
# Shares of the time from which each cause is worth a word.
_DATA_SHARE, _DATA_IDLE_SHARE = 0.35, 0.2
_LAUNCH_SHARE, _SYNC_SHARE, _COMMUNICATION_SHARE = 0.5, 0.15, 0.25
# Below this a step's wait for data is the loader's own overhead, which workers do not cure.
_LEAST_DATA_NS = 3_000_000
# A host that is busy with something else is not held back by launching.
_LEAST_KERNELS, _LONGEST_LAUNCH_GAP_NS = 20, 200_000
_FASTER_DATA = (
    "Give the DataLoader more workers, keep them between epochs, or load less per sample."
)


class _Steps(StepRows):
    gap = Column(np.int64)  # since the step before
    gap_sync = Column(np.int64)  # of that, idle after a blocking call


class _Window:
    """Steps that are judged together."""

    def __init__(self, steps: _Steps, lengths: Ints, gaps: Ints) -> None:
        # Sums without the rare outlier, and not medians, since a loader stalls every few steps.
        keep = np.argsort(lengths)[: len(steps) - (len(steps) + 15) // 20]
        self.steps, self._count, self._last = steps[keep], len(steps), steps[-1:]
        host = self.steps.end - self.steps.start + gaps[keep]
        self._time = max(int(lengths[keep].sum()), int(host.sum()), 1)

    def share(self, part: Ints) -> float:
        return int(part.sum()) / self._time

    def describe(self, part: Ints) -> str:
        return f"{self.share(part):.0%} of the time ({words.duration(part.mean())} a step)"

    def found(self, kind: str, part: Ints, message: str, next_step: str) -> Found:
        found = Found(
            kind, message, next_step, int(self._last.end[0]), span=int(self._last.span[0])
        )
        found.evidence = {evidence.SHARE: self.share(part), evidence.STEPS: self._count}
        return found


class Bottlenecks:
    def __init__(self, live: bool) -> None:
        self._live = live
        self._to_skip = WARM_UP_STEPS if live else 0
        self._fewest = _FEWEST_STEPS if live else 1
        self._judged = False
        self._last_end: int | None = None
        self._where = ""
        self._window: list[_Steps] = []
        self._stalls = Stalls()

    def review(self, review: Review) -> list[Found]:
        self._where = on_rank(review.process)
        rows = np.flatnonzero(review.figures.steps.type == SpanType.STEP)
        steps = _Steps(**vars(review.figures.steps[rows]))
        if len(steps):
            before = steps.start[0] if self._last_end is None else self._last_end
            steps.gap = np.maximum(steps.start - np.append(before, steps.end[:-1]), 0)
            self._last_end = int(steps.end[-1])
        steps.gap_sync = self._stalls.count_between(review, steps.start, steps.gap)

        fair = np.flatnonzero((steps.compile == 0) & ~steps.failed)
        fair, self._to_skip = fair[self._to_skip :], max(self._to_skip - len(fair), 0)
        if not len(fair):
            return []
        self._window.append(steps[fair])
        self._stalls.count_within(review, rows[fair])
        count, length = self._count(), int(steps.end[-1] - self._window[0].start[0])
        needed = _FEWEST_STEPS if length >= _LONG_WINDOW_NS else _WINDOW_STEPS
        full = count >= _MOST_STEPS or (count >= needed and length >= _WINDOW_NS)
        return self._judge() if full else []

    def conclude(self) -> list[Found]:
        """A few steps are enough only if they are all that the job took."""
        needed = _WINDOW_STEPS if self._judged else self._fewest
        return self._judge() if self._count() >= needed else []

    def _count(self) -> int:
        return sum(map(len, self._window))

    def _judge(self) -> list[Found]:
        steps, self._window, self._judged = _Steps.concat(self._window), [], True
        measured = steps[steps.idle != UNKNOWN]
        enough = len(measured) >= self._fewest
        found = list(self._by_kernels(measured) if enough else self._by_phases(steps))
        self._stalls.by_call.clear()
        return found

    def _by_phases(self, steps: _Steps) -> Iterator[Found]:
        # The time between steps counts in full: it is where a host may wait for its device.
        window = _Window(steps, steps.end - steps.start, steps.gap)
        data = window.steps.data
        if window.share(data) >= _DATA_SHARE and data.mean() >= _LEAST_DATA_NS:
            message = f"Steps{self._where} wait for data {window.describe(data)}."
            yield window.found("input_bound", data, message, _FASTER_DATA)

    def _by_kernels(self, steps: _Steps) -> Iterator[Found]:
        # A gap with an evaluation or a profiler's start in it says nothing about the steps.
        gaps = np.minimum(steps.gap, 2 * int(np.median(steps.gap)))
        steps.gap_sync = np.minimum(steps.gap_sync, gaps)
        window = _Window(steps, device_time(steps), gaps)
        steps, idle = window.steps, f"The GPU{self._where} is idle"

        part = steps.idle_data
        if window.share(part) >= _DATA_IDLE_SHARE and part.mean() >= _LEAST_DATA_NS:
            message = f"{idle} {window.describe(part)}, waiting for data."
            yield window.found("input_bound", part, message, _FASTER_DATA)

        part, kernels = steps.idle_launch, float(steps.kernels.mean())
        if (
            window.share(part) >= _LAUNCH_SHARE
            and kernels >= _LEAST_KERNELS
            and part.mean() / kernels <= _LONGEST_LAUNCH_GAP_NS
        ):
            message = (
                f"{idle} {window.describe(part)}, waiting for the host to launch {kernels:,.0f} "
                f"kernels that average {words.duration(steps.compute.mean() / kernels)}."
            )
            message += "" if self._live else " The profiler may have slowed the host."
            advice = "Use CUDA graphs or torch.compile, or a larger batch."
            found = window.found("launch_bound", part, message, advice)
            found.evidence[names.KERNEL_COUNT] = round(kernels)
            yield found

        part = steps.idle_sync + steps.gap_sync
        if window.share(part) >= _SYNC_SHARE and self._stalls.by_call:
            [(call, _)] = self._stalls.by_call.most_common(1)
            message = (
                f"{idle} {window.describe(part)} after the host has waited for it, "
                f"mostly at {call}."
            )
            advice = "Keep values on the device: each .item(), print or wait drains its queue."
            found = window.found("sync_stall", part, message, advice)
            found.evidence[evidence.CALL] = call
            yield found

        part = steps.exposed_communication
        if window.share(part) >= _COMMUNICATION_SHARE:
            message = (
                f"Collectives{self._where} run with no compute beside them {window.describe(part)}."
            )
            advice = "Look for a straggler, then overlap them with compute or accumulate gradients."
            yield window.found("exposed_communication", part, message, advice)


def device_time(steps: StepRows) -> Ints:
    """How long the device was each step's. It means nothing where kernels were not captured."""
    time: Ints = steps.compute + steps.exposed_communication + steps.copies + steps.idle
    return time
