"""Makes CPU PyTorch act on the fake GPU, so that programs written for `torch.cuda` can run."""

import contextlib
import functools
import inspect
from types import SimpleNamespace
from unittest import mock

import nvtx
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.fakes.cuda import gpu, uuid_of

_state = SimpleNamespace(stream=7, capturing=None)


class _KernelPerOperator(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.replace(".", "_")
        if _state.capturing is not None:
            _state.capturing.append(name)
            gpu.submit("cudaLaunchKernel")
        elif operator.namespace == "aten" and torch.utils.data.get_worker_info() is None:
            gpu.launch(name, 1000, stream=_state.stream)
        return operator(*args, **(kwargs or {}))


class _Graph:
    def capture_begin(self):
        gpu.submit("cudaStreamBeginCapture")
        self._nodes = _state.capturing = []

    def capture_end(self):
        _state.capturing = None
        gpu.submit("cudaStreamEndCapture")

    def replay(self):
        gpu.launch_graph(self._nodes, 1000)


@contextlib.contextmanager
def _capture(graph):
    graph.capture_begin()
    yield
    graph.capture_end()


def _triton(module, inputs):
    def run(*args):
        gpu.launch("triton_rehearsal", call="cuLaunchKernel")
        return module(*args)

    return run


def _replace(owner, name, fake):
    """Calls must still suit the real thing's signature."""
    signature = inspect.signature(getattr(owner, name))

    def call(*args, **kwargs):
        signature.bind(*args, **kwargs)
        return fake(*args, **kwargs)

    setattr(owner, name, call)


@functools.cache
def pretend(kernel_per_operator):
    gpu.set_device(0)
    fakes = {
        "synchronize": gpu.synchronize,
        "_sleep": lambda cycles: gpu.launch("spin_kernel", cycles // 2),
        "Stream": gpu.Stream,
        "default_stream": lambda: SimpleNamespace(cuda_stream=0, device_index=0),
        "stream": lambda stream: mock.patch.object(_state, "stream", stream.id),
        "graph": _capture,
        "device_count": lambda: 1,
        "mem_get_info": lambda: (1 << 30, 1 << 30),
        "get_device_properties": lambda index: SimpleNamespace(uuid=uuid_of(index)[4:]),
    }
    torch.optim.SGD([torch.ones(1)])  # its imports read the real `torch.cuda`
    for name, fake in fakes.items():
        _replace(torch.cuda, name, fake)
    mock.patch.object(torch.cuda, "CUDAGraph", _Graph).start()
    _replace(torch.cuda.nvtx, "range_push", nvtx.push_range)
    _replace(torch.cuda.nvtx, "range_pop", nvtx.pop_range)
    _replace(torch.cuda.nvtx, "range_start", nvtx.start_range)
    _replace(torch.cuda.nvtx, "range_end", nvtx.end_range)
    _replace(torch, "compile", functools.partial(torch.compile, backend=_triton))
    if kernel_per_operator:
        _KernelPerOperator().__enter__()
