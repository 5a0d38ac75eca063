"""The share of the steps' time that one cause takes. A stall counts only if it recurs."""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np

from otel_gpu.findings import words
from otel_gpu.table import Ints

# Windows last 5 s or more, so this reaches back to stalls that are minutes apart.
_WINDOWS_KEPT = 128
_CHANCE_STALLS = 2


class Share(NamedTuple):
    part: int  # nanoseconds, like `time`
    time: int
    steps: int

    @property
    def ratio(self) -> float:
        return self.part / max(self.time, 1)

    def describe(self) -> str:
        return f"{self.ratio:.0%} of the time ({words.duration(self.part / self.steps)} a step)"


class Window:
    """Steps that are judged together. A period is the host's time from one to the next."""

    def __init__(self, lengths: Ints, periods: Ints) -> None:
        self._lengths, self._periods = lengths, periods
        # Sums without the rare outlier, and not medians, since a loader stalls every few steps.
        self.usual = np.zeros(len(lengths), np.bool_)
        self.usual[np.argsort(lengths)[: len(lengths) - (len(lengths) + 15) // 20]] = True

    def share(self, part: Ints, stalls: bool) -> Share:
        """With `stalls`, also over the outliers that this part accounts for."""
        rows = self.usual | (stalls & (2 * part > self._lengths))
        time = max(int(self._lengths[rows].sum()), int(self._periods[rows].sum()))
        return Share(int(part[rows].sum()), time, int(rows.sum()))


class Cause:
    """One thing that may hold steps back, and the share of their time that is worth a word."""

    def __init__(self, least_ratio: float, least_ns: int = 0) -> None:
        self._least_ratio, self._least_ns = least_ratio, least_ns
        self._shares: collections.deque[Share] = collections.deque(maxlen=_WINDOWS_KEPT)
        self._longest: collections.deque[list[int]] = collections.deque(maxlen=_WINDOWS_KEPT)

    def _matters(self, share: Share) -> bool:
        return share.ratio >= self._least_ratio and share.part >= self._least_ns * share.steps

    def judge(self, window: Window, part: Ints) -> Share | None:
        """Its share, if that matters in the usual steps, or over the recent windows together."""
        whole = window.share(part, stalls=True)
        self._shares.append(whole)
        self._longest.append(np.sort(part)[-_CHANCE_STALLS:].tolist())
        if self._matters(window.share(part, stalls=False)):
            return whole
        if not self._matters(whole):
            return None
        recent = Share(*map(sum, zip(*self._shares, strict=True)))
        chance = sum(sorted(time for each in self._longest for time in each)[-_CHANCE_STALLS:])
        rest = Share(recent.part - chance, recent.time - chance, recent.steps)
        return recent if self._matters(rest) else None
