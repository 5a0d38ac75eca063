"""A figure and its interval, from noisy pairs."""

from __future__ import annotations

import math
import statistics
from typing import Final

_TRIMMED: Final = 0.1  # of the pairs at each end, where the machine's interruptions lie


def estimate(differences: list[float]) -> tuple[float, float]:
    """Their trimmed mean, and half its 95% interval by Tukey and McLaughlin's formula."""
    cut = int(len(differences) * _TRIMMED)
    kept = sorted(differences)[cut : len(differences) - cut]
    spread = statistics.stdev([kept[0]] * cut + kept + [kept[-1]] * cut)
    return statistics.fmean(kept), 2 * spread * math.sqrt(len(differences)) / len(kept)
