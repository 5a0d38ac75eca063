"""What otel-gpu adds to the time of a job on a GPU.

Several copies of one job run under each setting, and take short turns on the device in random
order. A second set of bare ones is the control.
"""

from __future__ import annotations

import contextlib
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.gpu_check.running import Row, Runner

_WAYS: dict[str, tuple[str | None, dict[str, str]]] = {
    "bare": (None, {}),
    "always on": ("auto", {}),
    "duty cycle 0.1": ("auto", {"OTEL_GPU_DUTY_CYCLE": "0.1"}),
    "whole graphs": ("auto", {"OTEL_GPU_CUDA_GRAPHS": "whole"}),
    "no CUPTI": ("auto", {"OTEL_GPU_KERNELS": "off"}),
    "control": (None, {}),
}
_LOADS = ("launch", "graph node", "compute-bound", "launch-bound")
_COPIES = 3
_SECONDS = 60  # three periods of the duty cycle


def _measure(runner: Runner) -> dict[str, dict[str, float]]:
    """Seconds by load and way. They are means, since a duty cycle makes only some turns slow."""
    # A rehearsal's figures mean nothing, so one run of each kind will do.
    ways = list(_WAYS)[:2] if runner.rehearsal else list(_WAYS) * _COPIES
    times: dict[str, dict[str, list[float]]] = {load: defaultdict(list) for load in _LOADS}
    with contextlib.ExitStack() as stack:
        jobs = []
        for number, way in enumerate(ways):
            detail, variables = _WAYS[way]
            ask = stack.enter_context(runner.talk("cost", f"cost-{number}", detail, **variables))
            jobs.append((way, ask))
        for _, ask in jobs:
            for load in _LOADS:
                ask(load)
        choose, end = random.Random(0), time.monotonic() + _SECONDS * (not runner.rehearsal)
        while time.monotonic() < end or not times[_LOADS[0]]:
            for load in _LOADS:
                for way, ask in choose.sample(jobs, len(jobs)):
                    times[load][way].append(float(ask(load)))
    return {load: {w: statistics.fmean(t) for w, t in times[load].items()} for load in _LOADS}


def cost(runner: Runner) -> Iterator[Row]:
    for load, ways in _measure(runner).items():
        bare = ways.pop("bare")
        slowdown = {way: seconds / bare - 1 for way, seconds in ways.items()}
        if load in _LOADS[:2]:
            claim, met = f"cost of a {load}", None
            added = [f"{way} {share * bare * 1e6:+.2f} µs" for way, share in slowdown.items()]
        else:
            most, least = 0.01, slowdown["always on"]
            if load == "launch-bound":
                most, least = 0.03, min(least, slowdown.get("duty cycle 0.1", least))
            claim, met = f"a {load} job slows by {most:.0%} at most", least <= most
            added = [f"{way} {share:+.1%}" for way, share in slowdown.items()]
        yield Row(claim, met, f"bare {bare * 1e6:,.2f} µs; {', '.join(added)}", needs_gpu=True)
