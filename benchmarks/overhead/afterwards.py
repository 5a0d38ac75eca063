"""The job that measures a step after `uninstrument()`: arguments as for `job`, without the tool.

That cannot be switched back and forth. So it forks three copies of itself, one of which is
instrumented for a while, and they take turns on one core. Each trio gives one figure for each.
"""

from __future__ import annotations

import functools
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Final

import otel_gpu
from benchmarks.overhead.job import TURNS
from benchmarks.overhead.training import Training, count_calls

RECORDED_STEPS: Final = 5
# The interpreter takes dozens of passes to specialise code again once a class has changed.
_SETTLING_STEPS: Final = 100
_STEPS_IN_A_TURN: Final = 2
_ORDERS: Final = tuple(itertools.permutations(TURNS))
_ROUNDS: Final = 3  # of every order
# Imported once, rather than in each instrumented copy.
_MODULES: Final = (
    *("otel_gpu.hosting.in_process_host", "otel_gpu.hosting.service", "otel_gpu_torch.hooks"),
    *("otel_gpu_otlp.destination", "otel_gpu_sdk.destination"),
)


def _use_the_heap(seed: int) -> list[object]:
    """Leave holes, as any job does. The first ones slow a step by over 1%, whoever makes them.

    Where they lie matters too. With the same ones in every trio, that luck would never average out.
    """
    sizes = random.Random(seed).choices(range(8, 3000), k=3000)
    kept: list[object] = [(bytes(size), {size: size}, [size]) for size in sizes]
    return kept[::4]


def _copy(step: Callable[[], None], instrumented: bool, seed: int, parent: Connection) -> None:
    # Any GPU job has threads. After a process's first, libc's allocator takes locks for good.
    threading.Thread(target=int).start()
    _kept = _use_the_heap(seed)
    if instrumented:
        otel_gpu.instrument()
    for _ in range(RECORDED_STEPS):
        step()
    if instrumented:
        otel_gpu.uninstrument()
    gc.collect()  # touches every object: copies that still shared pages would share caches too
    for _ in range(_SETTLING_STEPS):
        step()
    parent.send(count_calls(step))
    while parent.recv():
        step()
        began = time.process_time()
        for _ in range(_STEPS_IN_A_TURN):
            step()
        parent.send((time.process_time() - began) / _STEPS_IN_A_TURN)


def _trio(step: Callable[[], None], number: int) -> tuple[dict[str, float], int]:
    """Each copy's seconds for a step, and how many more calls the instrumented one makes in it."""
    forking = multiprocessing.get_context("fork")
    pipes, copies = {}, []
    for turn in _ORDERS[number % len(_ORDERS)]:
        pipes[turn], theirs = forking.Pipe()
        arguments = (step, turn == "on", number * len(TURNS) + TURNS.index(turn), theirs)
        copies.append(forking.Process(target=_copy, args=arguments, daemon=True))
        copies[-1].start()
        theirs.close()
    calls = {turn: pipe.recv() for turn, pipe in pipes.items()}
    times: dict[str, list[float]] = {turn: [] for turn in TURNS}
    for order in _ORDERS * _ROUNDS:
        for turn in order:
            pipes[turn].send(True)
            times[turn].append(pipes[turn].recv())
    for pipe, copy in zip(pipes.values(), copies, strict=True):
        pipe.send(False)
        copy.join()
    base = statistics.median(times["off"])
    return {
        turn: base + statistics.median(a - b for a, b in zip(own, times["off"], strict=True))
        for turn, own in times.items()
    }, calls["on"] - calls["off"]


def measure(training: Training, seconds: float) -> dict[str, Any]:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for module in _MODULES:
        importlib.import_module(module)
    step = functools.partial(training.step, iter(training.loader))
    step()
    trios: list[tuple[dict[str, float], int]] = []
    end = time.monotonic() + seconds
    while time.monotonic() < end or len(trios) < 8:
        trios.append(_trio(step, len(trios)))
    return {
        "times": {turn: [times[turn] for times, _ in trios] for turn in TURNS},
        "background": 0.0,
        "steps": RECORDED_STEPS * len(trios),
        "calls": max(calls for _, calls in trios),
    }


if __name__ == "__main__":
    width, rows, duration = sys.argv[1:]
    print(json.dumps(measure(Training(int(width), int(rows)), float(duration))))
