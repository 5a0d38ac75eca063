"""How far one of a driver's running totals has risen."""

from __future__ import annotations


class Tally:
    """The driver counts from boot, and starts over at a reset, or when the counter wraps."""

    def __init__(self, total: float) -> None:
        self._total = total
        self.risen: float = 0

    def follow(self, total: float) -> float:
        """Gives the rise since the last total."""
        # Taken for a new start, a mere dip would add all that was counted since boot.
        if self._total / 2 < total < self._total:
            return 0
        rise = total - self._total if total >= self._total else total
        self._total = total
        self.risen += rise
        return rise
