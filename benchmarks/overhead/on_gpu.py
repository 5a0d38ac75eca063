"""The time that otel-gpu and its peers add to the same training step on an NVIDIA GPU.

CUPTI cannot be switched within a process without changing what it costs. So copies of the job run
side by side, each with one tool or none, and take turns on the device. A turn is paired with the
nearest turn of a bare job, and further bare jobs are the control.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Final

import torch

from benchmarks.gpu_check.running import RESTING, TRACING
from benchmarks.harness import Result, show
from benchmarks.overhead import hosts
from benchmarks.overhead.estimates import estimate

_COPIES: Final = 2
_TRACING, _RESTING = "otel-gpu while it traces", "otel-gpu while it rests"
# The state that otel-gpu is in for nearly all of such a job, and the most that it may add.
_TARGETS: Final = {("launch-bound", _RESTING): 3, ("compute-bound", _TRACING): 0.5}
_SECONDS: Final = {"launch-bound": 55, "compute-bound": 20}


def _bare(command: Sequence[str]) -> hosts.Report:
    report = hosts.alone(command)
    return report | {"seen": report["steps"]}


def _ours(variables: Mapping[str, str]) -> tuple[str, hosts.Host]:
    return "tools:Tool", lambda command: hosts.launcher(command, variables=variables)


_WAYS: Final[dict[str, tuple[str, hosts.Host]]] = {
    "bare": ("tools:Tool", _bare),
    _TRACING: _ours(TRACING),
    _RESTING: _ours(RESTING),
    "otel-gpu with `OTEL_GPU_KERNELS=off`": _ours({"OTEL_GPU_KERNELS": "off"}),
    **hosts.PEER_TOOLS,
    "nothing: the control": ("tools:Tool", _bare),
}


def _turns(load: str, seconds: float) -> dict[str, list[tuple[float, float]]]:
    """For each way, when each turn was, and what a step took in it."""
    ways = list(_WAYS) * _COPIES
    turns: dict[str, list[tuple[float, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(ways)) as pool:

        def run(way: str) -> hosts.Report:
            tool, host = _WAYS[way]
            arguments = [tool, load, folder, str(len(ways)), str(seconds)]
            return hosts.run_checked(host, "gpu_job", arguments)

        for way, report in zip(ways, pool.map(run, ways), strict=True):
            turns[way] += report["times"]
    return turns


def _results(load: str, seconds: float) -> Iterator[Result]:
    turns = _turns(load, seconds)
    bare = turns.pop("bare")
    step = statistics.median(took for _, took in bare)
    for way, own in turns.items():
        pairs = [(took, min(bare, key=lambda turn: abs(turn[0] - when))[1]) for when, took in own]
        added, margin = estimate([100 * (took / without - 1) for took, without in pairs])
        detail = f"±{margin:.1f}%; {len(pairs)} pairs"
        lead = f"Time added to a {load} step of {step * 1e3:.1f} ms" if way == _TRACING else "..."
        yield Result(f"{lead} by {way}", added, "%", None, _TARGETS.get((load, way)), detail)


def measure(scale: float = 1) -> Iterator[Result]:
    hosts.check_set_up()
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch has no GPU here")
    for load, seconds in _SECONDS.items():
        yield from _results(load, scale * seconds)


if __name__ == "__main__":
    raise SystemExit(show(measure(*map(float, sys.argv[1:]))))
