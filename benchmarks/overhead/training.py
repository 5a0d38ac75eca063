"""The training step that every tool is measured on."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any, Final

import torch

MODULES: Final = 48
_BATCH: Final = 4
_BLOCKS: Final = 15


class Training:
    """A fetch, a forward through 48 modules (the container and the loss too), backward and SGD."""

    def __init__(self, width: int, rows: int, device: str = "cpu") -> None:
        torch.manual_seed(0)
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # or the step's time would follow the weights
        nn = torch.nn
        blocks = [(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(_BLOCKS)]
        self.model = nn.Sequential(*(x for block in blocks for x in block), nn.Linear(width, width))
        self.model.to(device)
        self.loss = nn.MSELoss()
        assert len([*self.model.modules(), self.loss]) == MODULES
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)
        samples = torch.utils.data.TensorDataset(
            *torch.randn(2, 4 * _BATCH, rows, width).to(device)
        )
        endless = torch.utils.data.RandomSampler(samples, replacement=True, num_samples=10**8)
        self.loader = torch.utils.data.DataLoader(samples, _BATCH, sampler=endless)

    def step(self, batches: Iterator[Any]) -> None:
        inputs, targets = next(batches)
        self.optimizer.zero_grad()
        self.loss(self.model(inputs), targets).backward()
        self.optimizer.step()


def _seconds(width: int, rows: int) -> float:
    training = Training(width, rows)
    batches, times = iter(training.loader), []
    for _ in range(15):
        began = time.thread_time()
        training.step(batches)
        times.append(time.thread_time() - began)
    return statistics.median(times[5:])


def fit(seconds: float) -> tuple[int, int]:
    """The width and the rows of a sample that make a step take this long on this machine."""
    width, rows = (64, 8) if seconds < 0.01 else (256, 16)
    for _ in range(8):
        rows = max(1, round(rows * seconds / _seconds(width, rows)))
    return width, rows


def count_calls(step: Any) -> int:
    """Of Python and C functions in one step. Unlike its time, this is exact."""
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        step()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")
