"""Explains a recompilation, by comparing the call with the one that compiled before it."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final, NamedTuple

import jax

from otel_gpu.conventions.xla import NEW_FUNCTION

_MAX_FUNCTIONS: Final = 1024
_MAX_CHANGES: Final = 3
_SHOWN: Final = (bool, int, float, type(None))


class _Signature(NamedTuple):
    function: Callable[[], Any]  # a weak reference, so that no closure is kept alive
    arguments: dict[str, tuple[str, str]]  # path -> (type or static value, placement)


def _names(function: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names + [f"args[{at}]" for at in range(len(names), count)]


def _listed(option: Any) -> list[Any]:
    if isinstance(option, int | str):
        return [option]
    return list(option) if isinstance(option, list | tuple | set | range) else []


def _static(value: Any) -> str:
    """Only numbers are spelled out: other values may be large, or private."""
    if type(value) in _SHOWN:
        return f"static {value}"
    try:
        return f"static {type(value).__name__} #{hash(value) & 0xFFFFFF:06x}"
    except TypeError:
        return f"static {type(value).__name__}"


def _leaf(leaf: Any) -> tuple[str, str]:
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return f"Python {type(leaf).__name__}", ""
    weak = "weak " if getattr(leaf, "weak_type", False) else ""
    kind = f"{weak}{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
    if not getattr(leaf, "committed", False):
        return kind, "any device"
    ids = sorted(device.id for device in leaf.sharding.device_set)
    where = f"device {ids[0]}" if len(ids) == 1 else f"{len(ids)} devices from {ids[0]}"
    return kind, f"{where} {getattr(leaf.sharding, 'spec', '')}".strip()


def _arguments(
    function: Any, options: Mapping[str, Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[tuple[str, tuple[str, str]]]:
    names = _names(function, len(args))
    numbers = _listed(options.get("static_argnums", options.get("static_broadcasted_argnums")))
    static = {names[at] for at in numbers if -len(names) <= at < len(names)}
    static.update(_listed(options.get("static_argnames")))
    for name, value in (*zip(names, args, strict=False), *kwargs.items()):
        if name in static:
            yield name, (_static(value), "")
        else:
            for path, leaf in jax.tree_util.tree_flatten_with_path(value)[0]:
                yield name + jax.tree_util.keystr(path), _leaf(leaf)


def _changes(old: _Signature, new: _Signature) -> Iterator[str]:
    for path, after in new.arguments.items():
        before = old.arguments.get(path)
        if before is None:
            yield f"{path} is new"
        elif before[0] != after[0]:
            yield f"{path} changed from {before[0]} to {after[0]}"
        elif before != after:
            yield f"{path} moved from {before[1]} to {after[1]}"
    yield from (f"{path} is gone" for path in old.arguments if path not in new.arguments)


def _place(function: Any) -> tuple[str, int] | None:
    """Not the code object: equal ones may come from different files."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else None


class History:
    """The last compiled signature of each function.

    Functions count as one if they share their code, since jitting a fresh lambda or closure on
    every call is the commonest cause of all.
    """

    def __init__(self) -> None:
        self._last: dict[tuple[str, object], _Signature] = {}
        self._owners: dict[str, tuple[str, int]] = {}  # of each name

    def title(self, name: str, function: Any) -> str:
        """With its place, if the name alone would not tell it from another function."""
        if len(self._owners) >= _MAX_FUNCTIONS:
            self._owners.clear()
        place = _place(function)
        if place is None or (name != "<lambda>" and self._owners.setdefault(name, place) == place):
            return name
        return f"{name} ({os.path.basename(place[0])}:{place[1]})"

    def reason(
        self,
        name: str,
        function: Any,
        options: Mapping[str, Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> str | None:
        """Why this call compiles, or `None` if the function has never been compiled."""
        key = name, _place(function) or id(function)
        try:
            reference: Callable[[], Any] = weakref.ref(function)
        except TypeError:
            reference = type(None)
        new = _Signature(reference, dict(_arguments(function, options, args, kwargs)))
        old = self._last.pop(key, None)
        if len(self._last) >= _MAX_FUNCTIONS:
            self._last.clear()
        self._last[key] = new
        if old is None:
            return None
        changes = list(_changes(old, new))
        if len(changes) > _MAX_CHANGES:
            changes[_MAX_CHANGES:] = [f"and {len(changes) - _MAX_CHANGES} more"]
        if old.function() is not function:
            changes.insert(0, NEW_FUNCTION)
        return "; ".join(changes) or (
            "no array changed: a static field of a pytree or a JAX setting did, "
            "or JAX's caches were cleared"
        )
