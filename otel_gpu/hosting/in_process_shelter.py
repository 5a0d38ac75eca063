"""Keeps the job's signal handlers out of our long tasks.

Python runs them on the main thread, wherever that is. One that raised in the pipeline would leave
it half-way through a change, or pass for a failure of ours and never reach the job.
"""

from __future__ import annotations

import _thread
import atexit
import os
import threading
import time
from collections.abc import Callable
from types import BuiltinFunctionType

from otel_gpu.errors import Tolerating


def _is_worth_a_thread() -> bool:
    """A green thread would share the main one's signals, and at exit there is no job to protect."""
    main = threading.main_thread()
    real = isinstance(_thread.start_new_thread, BuiltinFunctionType)
    return real and main.ident == threading.get_ident() and main.is_alive()


class _Task:
    def __init__(self, work: Callable[[], object], seconds: float) -> None:
        self._work, self._pid = work, os.getpid()
        self._deadline = time.monotonic() + seconds
        self._running = _thread.allocate_lock()
        self._running.acquire()
        self.done = False
        self.errors: list[BaseException] = []

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            self.errors.append(error)
        finally:
            self.done = True
            self._running.release()

    def wait(self) -> None:
        if not self.done and self._pid == os.getpid():
            self._running.acquire(timeout=max(0, self._deadline - time.monotonic()))


def sheltered(work: Callable[[], object], seconds: float) -> bool:
    """Do the work on another thread, and say whether it was done in time.

    If the wait is interrupted or runs out, the work goes on. It has to be able to run out: the
    work may need a lock that the caller holds, such as that of a module being imported.
    """
    task, started = _Task(work, seconds), False
    try:
        with Tolerating(RuntimeError):  # out of threads
            started = _is_worth_a_thread() and bool(_thread.start_new_thread(task.run, ()))
        if started:
            task.wait()
    except BaseException:
        if started:
            atexit.register(task.wait)
        raise
    if not started:
        task.run()
    if task.errors:
        raise task.errors.pop()
    return task.done
