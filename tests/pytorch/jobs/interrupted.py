"""A signal handler of the job's raises while our hooks are at work."""

import gc
import itertools
import signal
import sys
import weakref

import torch
import torch._dynamo  # once here, and not by every scenario's optimizer

from otel_gpu.job import session
from tests.fakes.torch_allocator import FakeAllocator
from tests.pytorch.models import Net, batch, loader, train, trainee
from tests.pytorch.scenarios import main, scenario


class Last(Net):
    """Its steps are those that must be whole."""


def time_out(number, frame):
    raise TimeoutError


def report_worker(number, frame):
    raise RuntimeError("DataLoader worker is killed")


def signal_at(count, place):
    """At the `count`th place in our code where Python could run a handler."""
    places = itertools.count()

    def watch(frame, event, _):
        code = frame.f_code
        ours = frame.f_globals["__name__"].startswith("otel_gpu")
        if ours and event in ("call", "c_return") and next(places) == count:
            place.append(f"{event} {code.co_name}")
            signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(watch)


def everywhere(handler, expected):
    signal.signal(signal.SIGUSR1, handler)
    FakeAllocator().start().allocate(1 << 20)
    model, optimizer = trainee()
    last, batches, stuck, kept = Last(), iter(loader(10_000)), [], []
    gc.disable()  # as many trainers do
    for count in itertools.count():
        train(model, optimizer, next(batches))
        place = []
        try:
            signal_at(count, place)
            train(model, optimizer, next(batches))
        except expected as error:
            error.belongings = torch.empty(0)
            belongings = weakref.ref(error.belongings)
        else:
            assert not place, f"swallowed at {place}"
            break
        finally:
            sys.setprofile(None)
        if belongings() is not None:
            kept += place
        torch.set_grad_enabled(True)
        train(model, optimizer, next(batches))
        track = session.current().recorder.track()
        if track.calls:
            stuck += place
            track.end_calls(KeyboardInterrupt())
            session.current().uninstrument("torch")
            session.current().instrument("torch")
        train(last, optimizer, next(batches))
    return count, stuck, kept


@scenario
def timeouts():
    return everywhere(time_out, TimeoutError)


@scenario
def dead_workers():
    """Their error is of the kind that PyTorch raises for what a device cannot do."""
    return everywhere(report_worker, RuntimeError)


@scenario
def ctrl_c():
    return everywhere(signal.default_int_handler, KeyboardInterrupt)


@scenario
def while_failing():
    class Awkward(Exception):
        def __str__(self):
            signal.raise_signal(signal.SIGINT)

    class Failing(Net):
        def forward(self):
            raise Awkward

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        Failing()()
    except KeyboardInterrupt as error:
        first = type(error.__context__).__name__
    model, optimizer = trainee()
    for _ in range(3):
        train(model, optimizer, batch())
    return first


if __name__ == "__main__":
    main()
