"""Runs the jobs of jobs.py, and keeps what they leave."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OTEL_GPU = str(Path(sys.executable).with_name("otel-gpu"))
_JOBS = str(Path(__file__).with_name("jobs.py"))
_JOB_SECONDS = 100
# The two states that capture is in by default, each for good. The second follows one window.
TRACING = {"OTEL_GPU_DUTY_CYCLE": "1"}
RESTING = {"OTEL_GPU_DUTY_CYCLE": "1e-6"}


@dataclass(frozen=True)
class Row:
    """A line of the results."""

    claim: str
    ok: bool | None  # None: a figure with no target, or something that was not tried
    evidence: str
    needs_gpu: bool = False  # a rehearsal works it out, and does not judge it


@dataclass(frozen=True)
class Job:
    facts: dict[str, Any]  # what the job returned
    telemetry: Any  # a `tests.support.telemetry.Telemetry`
    stderr: str


class JobError(Exception):
    pass


class Runner:
    def __init__(self, folder: Path, python: str, rehearsal: bool, seconds: float) -> None:
        self.folder, self.rehearsal, self._python = folder, rehearsal, python
        self._deadline = time.monotonic() + seconds
        self._job_seconds = _JOB_SECONDS * (4 if rehearsal else 1)  # on a small, shared machine
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith("OTEL_")}
        self._environment["OTEL_GPU_EXIT_SECONDS"] = "60"
        # `doctor` looks at the Python on PATH.
        paths = (os.path.dirname(python), os.environ.get("PATH"))
        self._environment["PATH"] = os.pathsep.join(filter(None, paths))
        if rehearsal:
            self._environment |= importlib.import_module("tests.fakes.cuda").environment_for_torch()

    @contextlib.contextmanager
    def _process(
        self, label: str, command: Sequence[str], extra: Mapping[str, str], seconds: float
    ) -> Iterator[subprocess.Popen[str]]:
        """Its stderr is kept. A hang costs this command alone."""
        seconds = min(seconds, self._deadline - time.monotonic())
        if seconds <= 0:
            raise JobError("no time was left for it")
        with (self.folder / f"{label}.err").open("wb") as stderr:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self._environment | dict(extra),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                errors="replace",
                start_new_session=True,
            )

        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(seconds, kill)
        timer.start()
        try:
            yield process
        finally:
            timer.cancel()
            kill()

    def _finish(self, label: str, process: subprocess.Popen[str]) -> tuple[str, str]:
        said, _ = process.communicate()
        (self.folder / f"{label}.out").write_text(said)
        complained = (self.folder / f"{label}.err").read_text(errors="replace")
        if status := process.returncode:
            problem = "no end in time" if status == -signal.SIGKILL else f"status {status}"
            raise JobError(f"{problem}: {(complained or said)[-400:]}")
        return said, complained

    def command(
        self, label: str, command: Sequence[str], extra: Mapping[str, str]
    ) -> tuple[str, str]:
        """Its stdout and stderr, which are also kept."""
        with self._process(label, command, extra, self._job_seconds) as process:
            return self._finish(label, process)

    def _command_of(self, name: str, label: str, detail: str | None) -> list[str]:
        launcher = [OTEL_GPU, "run", "--detail", detail, "--out", label, "--"] if detail else []
        return [*launcher, self._python, _JOBS, name, *["--rehearse"] * self.rehearsal]

    def job(self, name: str, label: str = "", detail: str | None = "full", **extra: str) -> Job:
        """Run a job, under the launcher unless `detail` is None."""
        label = label or name
        stdout, stderr = self.command(label, self._command_of(name, label, detail), extra)
        read = importlib.import_module("tests.support.run_folders").read_run_folder
        telemetry = read(self.folder / label) if detail else None
        return Job(json.loads(stdout.splitlines()[-1]), telemetry, stderr)

    @contextlib.contextmanager
    def talk(
        self, name: str, label: str, detail: str | None, **extra: str
    ) -> Iterator[Callable[[str], str]]:
        """Start a job that answers each line with another."""
        command = self._command_of(name, label, detail)
        with self._process(label, command, extra, 2 * self._job_seconds) as process:

            def ask(line: str) -> str:
                assert process.stdout is not None
                with contextlib.suppress(BrokenPipeError):
                    print(line, file=process.stdin, flush=True)
                return process.stdout.readline() or self._finish(label, process)[0]

            yield ask
            self._finish(label, process)

    def own_packages(self) -> str:
        """A `PYTHONPATH` with which a job can import otel-gpu itself."""
        paths = (self._environment.get("PYTHONPATH"), sysconfig.get_path("purelib"))
        return os.pathsep.join(filter(None, paths))
