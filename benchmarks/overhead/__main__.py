"""Runs every job in turn. An argument scales their durations, as in `0.2` for a quick look."""

from __future__ import annotations

import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.harness import Result, show
from benchmarks.overhead import hosts
from benchmarks.overhead.estimates import estimate
from benchmarks.overhead.hosts import Host
from benchmarks.overhead.training import MODULES, fit

# A tool's time is shared among processes, since each has its own layout of code and heap.
_FEWEST_PROCESSES, _LONGEST_SECONDS = 4, 20


@dataclass(frozen=True)
class _Cost:
    """Each figure is a percentage of the step."""

    added: float
    margin: float
    detail: str

    @classmethod
    def of(cls, *reports: hosts.Report, measured: str = "on") -> _Cost:
        on, off, control = (
            [seconds for report in reports for seconds in report["times"][turn]]
            for turn in (measured, "off", "control")
        )
        step = statistics.median(off)
        added, margin = estimate([100 * (a / b - 1) for a, b in zip(on, off, strict=True)])
        zero, _ = estimate([100 * (a / b - 1) for a, b in zip(control, off, strict=True)])
        added += 100 * statistics.fmean(report["background"] for report in reports) / step
        among = ""
        if len(reports) > 1:
            each = [cls.of(report, measured=measured).added for report in reports]
            among = f" in {len(each)} processes, of {min(each):.2f}% to {max(each):.2f}%"
            margin = max(margin, estimate(each)[1])  # one process's pairs share its luck
        detail = (
            f"±{margin:.2f}%, control {zero:+.2f}%; {added * step * 1e4:,.0f} µs "
            f"on {step * 1e3:.1f} ms, {len(on):,} pairs{among}"
        )
        return cls(added, margin, detail)

    def result(self, measure: str, at_most: float | None = None) -> Result:
        return Result(measure, self.added, "%", at_most=at_most, detail=self.detail)


def _run(host: Host, job: Sequence[str], size: tuple[int, int], seconds: float) -> hosts.Report:
    module, *tool = job
    arguments = [*tool, *map(str, (*size, seconds))]
    return hosts.run_checked(host, module, arguments)


def _pooled(host: Host, tool: str, size: tuple[int, int], seconds: float) -> _Cost:
    count = max(_FEWEST_PROCESSES, math.ceil(seconds / _LONGEST_SECONDS))
    return _Cost.of(*(_run(host, ("job", tool), size, seconds / count) for _ in range(count)))


def _beside_peers(
    size: tuple[int, int], label: str, at_most: float, seconds: float, peer_seconds: float
) -> list[Result]:
    ours = _pooled(hosts.launcher, "tools:OtelGpu", size, seconds)
    uncompiled = _pooled(hosts.uncompiled, "tools:OtelGpu", size, peer_seconds)
    peers = {
        name: _pooled(host, tool, size, peer_seconds)
        for name, (tool, host) in hosts.PEER_TOOLS.items()
    }
    best = min(peers, key=lambda name: peers[name].added)
    return [
        ours.result(f"The job's extra CPU time on a {label} step of {MODULES} modules", at_most),
        uncompiled.result("... ours, with the hot path interpreted"),
        *(cost.result(f"... with {name} instead") for name, cost in peers.items()),
        Result("... ours over the best peer's", ours.added / peers[best].added, "x", at_most=1),
    ]


def _afterwards(size: tuple[int, int], seconds: float) -> list[Result]:
    report = _run(hosts.in_process, ("afterwards",), size, seconds)
    cost, modules = _Cost.of(report), report["modules"]
    unmeasurable = min(round(cost.margin, 2), 0.5)  # noise must not excuse a real cost
    return [
        cost.result("Extra CPU time on the 3 ms step after `uninstrument()`", unmeasurable),
        Result("... extra function calls", report["calls"], "", at_most=0),
        Result("... modules that instrumenting imported", modules["on"], ""),
        _Cost.of(report, measured="imports").result(
            f"... with no otel-gpu, after importing {modules['imports']} unrelated modules instead"
        ),
        _Cost.of(report, measured="lookups").result(
            "... with no otel-gpu, after emptying Python's attribute cache instead"
        ),
    ]


def measure(scale: float = 1) -> list[Result]:
    hosts.check_set_up()
    short, long = fit(0.003), fit(0.030)
    results = _beside_peers(short, "3 ms", 3, 120 * scale, 8 * scale)
    cost = _pooled(hosts.with_allocator, "tools:OtelGpuWithAllocator", short, 120 * scale)
    results.append(cost.result("... ours, also reading a simulated allocator", 3))
    # Anything shorter leaves an interval as wide as the target.
    results += _beside_peers(long, "30 ms", 0.5, 900 * scale, 40 * scale)
    return results + _afterwards(short, 450 * scale)


if __name__ == "__main__":
    raise SystemExit(show(measure(*map(float, sys.argv[1:]))))
