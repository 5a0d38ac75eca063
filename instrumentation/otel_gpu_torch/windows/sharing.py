"""Gets out of the way of the user's profiler, and of graph captures."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final

import torch

from otel_gpu.errors import report_fault, warn_once
from otel_gpu.job.capture import KernelCapture
from otel_gpu.job.patches import Patches, Wrapper
from otel_gpu.job.recorder import Recorder
from otel_gpu.job.windows import Windows
from otel_gpu_torch import graph_captures, private
from otel_gpu_torch.windows import kineto

_PART: Final = "sharing the profiler"
# Before this, CUPTI can hang a process in which a graph already exists.
_CUDA_SAFE_WITH_GRAPHS: Final = 12


def _guarded(action: Callable[..., bool | None]) -> Callable[..., bool | None]:
    def run(*args: Any) -> bool | None:
        try:
            return action(*args)
        except Exception as error:
            report_fault(_PART, error)
            return None

    return private.unseen(run)


def _entering(enter: Callable[[], bool | None], leave: Callable[[], None]) -> Wrapper:
    """`enter` says whether it changed anything that `leave` must undo if the call fails."""
    enter_safely, leave_safely = _guarded(enter), _guarded(leave)

    def wrapper(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        entered = enter_safely()
        try:
            return wrapped(*args, **kwargs)
        except BaseException:
            if entered:
                leave_safely()
            raise

    private.skip_code(wrapper.__code__)
    return wrapper


def _leaving(leave: Callable[[], None]) -> Wrapper:
    leave_safely = _guarded(leave)

    def wrapper(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        try:
            return wrapped(*args, **kwargs)
        finally:
            leave_safely()

    private.skip_code(wrapper.__code__)
    return wrapper


class _Room:
    """What has stepped aside, for each thread on which the user has a profiler."""

    def __init__(self, recorder: Recorder, windows: Windows | None, patches: Patches) -> None:
        self._recorder, self._windows, self._patches = recorder, windows, patches
        self._paused: dict[int, list[KernelCapture]] = {}

    def start(self) -> bool:
        """`emit_nvtx` and the legacy profiler need no CUPTI, and the first even feeds ours."""
        thread = threading.get_ident()
        if thread in self._paused or not self._patches.active:
            return False
        self._paused[thread] = []
        if self._windows is not None:
            self._windows.suspend()
        return True

    def prepare(self) -> bool:
        started = self.start()
        paused = self._paused.get(threading.get_ident())
        if paused == []:
            for capture in self._recorder.captures:
                paused.append(capture)
                capture.pause()
        return started

    def stop(self) -> None:
        # Servers start and stop a profiler from whichever thread takes the request.
        thread = threading.get_ident()
        thread = thread if thread in self._paused else next(iter(self._paused), thread)
        paused = self._paused.pop(thread, None)
        if paused is not None:
            if self._windows is not None:
                self._windows.resume()
            for capture in paused:
                capture.resume()


def make_room(recorder: Recorder, windows: Windows | None, patches: Patches) -> None:
    room = _Room(recorder, windows, patches)
    preparing = _entering(room.prepare, room.stop)
    wrappers = {
        **dict.fromkeys(kineto.PREPARING, preparing),
        **dict.fromkeys(kineto.STARTING, _entering(room.start, room.stop)),
        **dict.fromkeys(kineto.STOPPING, _leaving(room.stop)),
    }
    for module in kineto.holders():
        for name in wrappers.keys() & vars(module).keys():
            patches.wrap(module, name, wrappers[name])
    # That class stops its own CUPTI after the functions above, so it holds the room itself.
    outer = _Room(recorder, windows, patches)
    patches.wrap(kineto.schedulers(), "prepare_trace", _entering(outer.prepare, outer.stop))
    patches.wrap(kineto.schedulers(), "stop_trace", _leaving(outer.stop))
    _make_room_for_collectors(recorder, _Room(recorder, windows, patches), patches)


def _make_room_for_collectors(recorder: Recorder, room: _Room, patches: Patches) -> None:
    """These run with no profile too, and the newer ones go on after it, until it is exported."""

    def taken(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        if patches.active and recorder.config.kernels != "off":
            warn_once("collector", "PyTorch's own collector keeps CUPTI, so kernel capture ends")
        return result

    def hook(module: ModuleType) -> None:
        collector = kineto.COLLECTORS[module.__name__]
        owner = getattr(module, collector.name)
        patches.wrap(owner, "start", _entering(room.prepare, room.stop))
        if collector.gives_back:
            patches.wrap(owner, "stop", _leaving(room.stop))
        else:
            patches.wrap(owner, "start", taken)

    for module in kineto.COLLECTORS:
        patches.when_imported(module, hook)


def keep_out_of_graphs(windows: Windows, patches: Patches) -> None:
    """Closing a window asks the device whether it is done, which would ruin a capture."""
    release = (torch.version.cuda or "").partition(".")[0]
    for_good = release.isdigit() and int(release) < _CUDA_SAFE_WITH_GRAPHS
    begin = _guarded(lambda _: windows.suspend())
    end = _guarded(lambda _: None if for_good else windows.resume())
    graph_captures.for_each_class(
        patches, _PART, lambda found: graph_captures.watch(patches, found, begin, end)
    )
