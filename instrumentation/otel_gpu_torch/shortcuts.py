"""Ways around the frames of the busiest `wrappers`. Only `shortcuts.pyx`, compiled, has any.

Each is given a wrapper and what it was made from, and gives what to install in its place.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otel_gpu_torch.backward import Backwards
    from otel_gpu_torch.forward import Forwards
    from otel_gpu_torch.ranges import Ranges
    from otel_gpu_torch.wrappers import Function


def module_call(wrapper: Function, original: Function, hooks: Forwards) -> Function:
    return wrapper


def range_enter(wrapper: Function, original: Function, hooks: Ranges) -> Function:
    return wrapper


def range_exit(wrapper: Function, original: Function, hooks: Ranges) -> Function:
    return wrapper


def backward(wrapper: Function, original: Function, hooks: Backwards) -> Function:
    return wrapper
