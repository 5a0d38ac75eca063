"""Compilations, from the events that `jax.monitoring` announces on the compiling thread."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable, Mapping
from time import monotonic_ns
from typing import Any, Final, NamedTuple

import jax

from otel_gpu.conventions import attributes
from otel_gpu.errors import Tolerating
from otel_gpu.job.patches import Patches
from otel_gpu.job.scope import NOT_MEASURED, Scope
from otel_gpu.job.track import Track
from otel_gpu.journal.format import Record
from otel_gpu.kinds import SpanType
from otel_gpu_jax import internals
from otel_gpu_jax.gate import Gate
from otel_gpu_jax.signatures import History

_STAGE: Final = "/jax/core/compile/"
_LAST_STAGE: Final = _STAGE + "backend_compile_duration"
_CACHE_EVENTS: Final = {
    "/jax/compilation_cache/compile_requests_use_cache": "miss",  # unless a hit follows
    "/jax/compilation_cache/cache_hits": "hit",
}
# Every eager `jax.numpy` operation compiles once per shape. Those show only when this slow.
SLOW_SECONDS: Final = 1.0
_MAX_NAMES: Final = 4096


class Callee(NamedTuple):
    """What is known of a function that the user jitted."""

    name: str
    aliases: tuple[str, ...]  # what JAX's events may call it
    function: Any  # before it was jitted
    options: Mapping[str, Any]


def plain_name(name: str) -> str:
    """`f`, from `jit(f)` and `pmap(f)`."""
    return name.partition("(")[2][:-1] if name.startswith(("jit(", "pmap(")) else name


class ThreadState(threading.local):
    # The jitted call in progress: its callee, and its positional and keyword arguments.
    call: tuple[Callee, tuple[Any, ...], dict[str, Any]] | None = None
    scope: Scope | None = None  # the compilation in progress
    aliases: tuple[str, ...] = ()
    known: dict[str, str]  # its attributes
    cache: str | None = None


class Compiles:
    """In a call, one span covers tracing, lowering and compiling. Elsewhere, only the last."""

    def __init__(self) -> None:
        self.state = ThreadState()
        # Those that have used JAX at all, as far as can be seen.
        self.threads: set[int] = set()
        self._names: set[str] = set()
        self._history = History()

    def expect(self, name: str) -> None:
        """Compilations of this name are the user's, also ahead of time or under `grad`."""
        if len(self._names) < _MAX_NAMES:
            self._names.add(name)

    def install(self, gate: Gate, patches: Patches) -> None:
        for kind, listener in (
            ("scalar", self._stage_began),
            ("event_duration", self._stage_ended),
            ("event", self._cache_event),
        ):
            self._listen(gate, patches, kind, listener)

    def _listen(self, gate: Gate, patches: Patches, kind: str, handle: Callable[..., None]) -> None:
        def listener(event: str, value: float = 0, **details: Any) -> None:
            try:
                if event.startswith(_STAGE) or event in _CACHE_EVENTS:
                    # An eager operation under `grad` compiles too, but never while being traced.
                    track = gate.recorder.track() if gate.open else None
                    if track is not None:
                        handle(track, event, value, plain_name(str(details.get("fun_name", ""))))
            except BaseException as error:
                gate.fail(error)

        def remove() -> None:
            # The oldest versions cannot, and the user may have cleared all listeners.
            with contextlib.suppress(AttributeError, AssertionError, ValueError):
                public = getattr(jax.monitoring, f"unregister_{kind}_listener", None)
                (public or internals.former_unregister(kind))(listener)

        secs = "_secs" if kind == "event_duration" else ""
        getattr(jax.monitoring, f"register_{kind}{secs}_listener")(listener)
        patches.on_undo(remove)

    def _stage_began(self, track: Track, event: str, time: float, name: str) -> None:
        state = self.state
        state.cache = None
        self.note_thread(track)
        track.recorder.allocators.search()  # so that even a brief run of bare calls has readings
        if state.scope is not None:
            return
        reason = title = None
        if state.call is not None and name in state.call[0].aliases:
            callee, args, kwargs = state.call
            name, state.aliases = callee.name, callee.aliases
            # This runs the flattening of the user's own classes, which may refuse.
            with Tolerating(Exception):
                title = self._history.title(name, callee.function)
                reason = self._history.reason(name, callee.function, callee.options, args, kwargs)
        elif event == _LAST_STAGE and name in self._names:
            state.aliases = (name,)
        else:
            return
        state.known = {attributes.COMPILE_FUNCTION: title or name}
        if reason is not None:
            state.known[attributes.COMPILE_REASON] = reason
        text = json.dumps(state.known)
        state.scope = track.open(SpanType.COMPILE, f"compile {name}", 0, text, current=False)

    def note_thread(self, track: Track) -> None:
        if len(self.threads) < 2:
            self.threads.add(track.thread)

    def _cache_event(self, track: Track, event: str, value: float, name: str) -> None:
        # JAX announces a look-up even where there is no cache to look in.
        if event in _CACHE_EVENTS and jax.config.jax_compilation_cache_dir:
            self.state.cache = _CACHE_EVENTS[event]

    def _stage_ended(self, track: Track, event: str, seconds: float, name: str) -> None:
        state = self.state
        if event != _LAST_STAGE:
            return
        cache = {} if state.cache is None else {attributes.COMPILE_CACHE: state.cache}
        if state.scope is not None:
            if name in state.aliases:
                if cache:
                    state.scope.note(json.dumps(state.known | cache))
                self.end()
        elif seconds >= SLOW_SECONDS:
            known = json.dumps({attributes.COMPILE_FUNCTION: name} | cache)
            end, span = monotonic_ns(), track.recorder.new_span()
            tag = Record.BEGIN | SpanType.COMPILE << 8 | track.strings[f"compile {name}"]
            start = end - int(seconds * 1e9)
            if track.buffer.write(tag, start, span, 0, 0, 0, track.thread | track.strings[known]):
                track.buffer.write(Record.END, end, span, *(NOT_MEASURED,) * 4, spare=0)

    def end(self, error: BaseException | None = None) -> None:
        """End the open compilation, if any: tracing may fail, or find it compiled already."""
        scope, self.state.scope = self.state.scope, None
        if scope is not None:
            scope.track.close(scope, error)
