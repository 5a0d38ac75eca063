"""What otel-gpu adds to the time of a job on a GPU.

Several copies of one job run under each setting, and take short turns on the device in random
order. A second set of bare ones is the control. A job that takes turns launches too little to be
sampled, so the share of the time that is traced by default comes from one that runs alone.
"""

from __future__ import annotations

import contextlib
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.gpu_check.running import RESTING, TRACING, Row, Runner
from benchmarks.overhead.estimates import estimate

_WAYS: dict[str, tuple[str | None, dict[str, str]]] = {
    "bare": (None, {}),
    "tracing": ("auto", TRACING),
    "resting": ("auto", RESTING),
    "whole graphs": ("auto", TRACING | {"OTEL_GPU_CUDA_GRAPHS": "whole"}),
    "no CUPTI": ("auto", {"OTEL_GPU_KERNELS": "off"}),
    "control": (None, {}),
}
_LOADS = ("launch", "graph node", "compute-bound", "launch-bound")
_COPIES = 3
_SECONDS = 45


def _measure(runner: Runner) -> dict[str, dict[str, list[float]]]:
    """By load and way, the mean seconds of its copies in each round."""
    # A rehearsal's figures mean nothing, so one run of each kind will do.
    ways = list(_WAYS)[:3] if runner.rehearsal else list(_WAYS) * _COPIES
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
        while time.monotonic() < end or len(times[_LOADS[0]]["bare"]) < 2:
            for load in _LOADS:
                turns = [(way, float(ask(load))) for way, ask in choose.sample(jobs, len(jobs))]
                for way in dict.fromkeys(ways):
                    times[load][way].append(statistics.fmean(t for w, t in turns if w == way))
    return times


def _traced_share(runner: Runner) -> float:
    job = runner.job("launching", detail="auto")
    (coverage,) = job.telemetry.latest("otel_gpu.capture.coverage")
    return float(coverage.value)


def cost(runner: Runner) -> Iterator[Row]:
    share = _traced_share(runner)
    evidence = f"{share:.1%} of its last minute was traced"
    yield Row("a launch-bound job is sampled", 0 < share < 0.05, evidence, needs_gpu=True)
    for load, ways in _measure(runner).items():
        bare = ways.pop("bare")
        usual = statistics.median(bare)
        slowdown = {
            way: estimate([a / b - 1 for a, b in zip(seconds, bare, strict=True)])
            for way, seconds in ways.items()
        }
        if load in _LOADS[:2]:
            claim, met = f"cost of a {load}", None
            added = [f"{way} {by * usual * 1e6:+.2f} µs" for way, (by, _) in slowdown.items()]
        else:
            most, default = 0.01, slowdown["tracing"][0]
            if load == "launch-bound":
                speed = share / (1 + default) + (1 - share) / (1 + slowdown["resting"][0])
                most, default = 0.03, 1 / speed - 1
            claim, met = f"a {load} job slows by {most:.0%} at most", default <= most
            added = [f"{way} {by:+.1%} ±{margin:.1%}" for way, (by, margin) in slowdown.items()]
            added.insert(0, f"by default {default:+.1%}")
        yield Row(claim, met, f"bare {usual * 1e6:,.2f} µs; {', '.join(added)}", needs_gpu=True)
