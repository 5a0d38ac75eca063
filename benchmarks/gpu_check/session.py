"""Runs the checks, and writes the results table and the recordings."""

from __future__ import annotations

import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.gpu_check import checks
from benchmarks.gpu_check.cost import cost
from benchmarks.gpu_check.running import Row, Runner

_ORDER = """doctor eager profiler graphs resting names xla loader allocator oom faulty stuck ranks
windows compiled in_process arrays"""
CHECKS = {name: getattr(checks, name) for name in _ORDER.split()} | {"cost": cost}
# Leaves time to install and to write the results within eight minutes.
_SECONDS = 430
_REHEARSAL_SECONDS = 1500  # it may share a small machine with other tests


def _rows(name: str, runner: Runner) -> Iterator[Row]:
    try:
        yield from CHECKS[name](runner)
    except Exception as error:
        yield Row("it runs to its end", False, f"{type(error).__name__}: {error}")


def _verdict(row: Row, rehearsal: bool) -> str:
    if rehearsal and row.needs_gpu:
        return "needs a GPU"
    return {True: "ok", False: "FAILED", None: "-"}[row.ok]


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")[:600]


def run(names: Sequence[str], out: Path, python: str, rehearsal: bool) -> int:
    """Give the exit status: 1 if anything failed."""
    out.mkdir(parents=True, exist_ok=True)
    began, failures = time.monotonic(), 0
    with tempfile.TemporaryDirectory() as folder, (out / "results.md").open("w") as table:

        def say(line: str) -> None:  # at once, in case the machine is lost
            print(line, flush=True)
            print(line, file=table, flush=True)

        seconds = _REHEARSAL_SECONDS if rehearsal else _SECONDS
        runner = Runner(Path(folder), python, rehearsal, seconds)
        say("A rehearsal, with no GPU.\n" if rehearsal else "On a GPU.\n")
        say("| Check | Claim | Result | Evidence |\n|---|---|---|---|")
        for name in names:
            for row in _rows(name, runner):
                verdict = _verdict(row, rehearsal)
                failures += verdict == "FAILED"
                say(f"| {name} | {row.claim} | {verdict} | {_cell(row.evidence)} |")
        say(f"\n{failures} failed, in {time.monotonic() - began:.0f} s.")
        # Run folders, the frameworks' own profiles of the same runs, and all that was printed.
        with tarfile.open(out / "recordings.tar.gz", "w:gz") as archive:
            for item in sorted(Path(folder).iterdir()):
                if not (item.is_dir() and item.name.startswith("cost")):
                    archive.add(item, item.name)
    return int(failures > 0)
