"""One of the jobs of on_gpu.py: `python -m benchmarks.overhead.gpu_job TOOL LOAD FOLDER JOBS S`.

The jobs find each other in FOLDER, and pass a lock there from hand to hand.
"""

from __future__ import annotations

import fcntl
import json
import os
import pkgutil
import sys
import time
from pathlib import Path
from typing import Any, Final

import torch

from benchmarks.gpu_check.jobs import share_cores, spend_allowance
from benchmarks.overhead.tools import Tool
from benchmarks.overhead.training import Training

# For each: the width, the rows of a sample, and the steps that are timed in a turn.
LOADS: Final = {"launch-bound": (64, 8, 6), "compute-bound": (1024, 2560, 2)}
_WARM_UP_STEPS: Final = 10
_PATIENCE_SECONDS: Final = 60


def _wait_for_all(folder: Path, jobs: int) -> None:
    (folder / f"{os.getpid()}.ready").touch()
    end = time.monotonic() + _PATIENCE_SECONDS
    while len(list(folder.glob("*.ready"))) < jobs:
        if time.monotonic() > end:
            raise SystemExit("another job did not start")
        time.sleep(0.05)


def _clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def measure(tool: Tool, steps: int, folder: Path, jobs: int, seconds: float) -> dict[str, Any]:
    tool.install()
    batches, times, made = iter(tool.training.loader), [], 0

    def run(count: int) -> float:
        nonlocal made
        began = _clock()
        for _ in range(count):
            tool.step(batches)
        made += count
        return (_clock() - began) / count

    tool.start()
    run(_WARM_UP_STEPS)
    tool.stop()
    _wait_for_all(folder, jobs)
    share_cores()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with open(folder / "turn", "w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            spend_allowance()
            tool.start()
            run(1)  # the device and the caches have been another job's
            times.append((time.monotonic(), run(steps)))
            tool.stop()
        time.sleep(0.01)  # or the lock would come straight back
    return {"times": times, "steps": made, "seen": tool.finish()}


if __name__ == "__main__":
    name, load, meeting, count, duration = sys.argv[1:]
    width, rows, timed = LOADS[load]
    chosen = pkgutil.resolve_name(f"{__package__}.{name}")(Training(width, rows, "cuda"))
    print(json.dumps(measure(chosen, timed, Path(meeting), int(count), float(duration))))
