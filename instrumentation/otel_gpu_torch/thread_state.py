"""What the hooks know about one thread."""

from __future__ import annotations

from typing import Any


class ThreadState:
    __slots__ = ("muted", "path", "phase", "replicated", "room", "scaled", "updates_before")

    def __init__(self, room: int) -> None:
        self.room = room  # levels of modules that may still get spans
        self.muted = False  # in a fetch or a compilation, where nothing is a phase
        self.path: list[Any] = []  # the modules that have spans open, when they may nest
        self.phase: Any = None  # the innermost of PyTorch's open ranges that mark phases
        self.replicated: Any = None  # weakly, the DDP model that the next backward reduces for
        self.updates_before = 0  # `Calls.updates_in_backward` when the backward began
        self.scaled: int | None = None  # the optimizer that `GradScaler` has yet to step
