"""Hosted in the job, our long tasks begin on its main thread, where signal handlers raise."""

import re

import pytest

from tests.ecosystem.apps import SDK, journals, run_app, step_count

INTERRUPT = """
import faulthandler, signal, sys, threading, time
faulthandler.dump_traceback_later(120, exit=True)

def handler(number, frame):
    raise {kind}

def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

def interrupted(work):
    try:
        work()
        time.sleep(20)
    except {kind}:
        print("interrupted")

signal.signal(signal.SIGUSR1, handler)
"""

# The signal comes with the last of a series of audit events.
STARTING = """
awaited = {events}

def audit(event, arguments):
    if event == "os.listdir" and str(arguments[0]).endswith("journals"):
        event = "tidying"
    if awaited and event == awaited[0]:
        del awaited[0]
        if not awaited:
            interrupt()

{set_up}
otel_gpu.instrument()
step = otel_gpu.step()
sys.addaudithook(audit)
interrupted(step.__enter__)
steps(3)
"""
MOMENTS = {
    "importing": ["import"] * 30,
    "making_the_journal": ["fcntl.flock"],
    "opening_destinations": ["fcntl.flock", "import"],
    "tidying": ["tidying"],
}

INSTRUMENTING = """
awaited = ["otel_gpu.settings"]
sys.addaudithook(lambda event, args: event == "import" and args[0] in awaited and interrupt())
set_up()
interrupted(otel_gpu.instrument)
awaited.clear()
otel_gpu.instrument()
steps(3)
"""

DELIVERING = """
from opentelemetry.sdk.trace import SpanProcessor

class Slow(SpanProcessor):
    armed = True

    def on_end(self, span):
        if self.armed and asked.wait():
            self.armed = False
            time.sleep(0.3)
            interrupt()
            time.sleep(0.3)

def deliver():
    asked.set()
    otel_gpu.{function}()

asked = threading.Event()
set_up()[0].add_span_processor(Slow())
otel_gpu.instrument()
steps(3)
interrupted(deliver)
steps(3)
"""

kinds = pytest.mark.parametrize("kind", ["TimeoutError", "KeyboardInterrupt"])


def run_interrupted(source, kind, folder):
    prelude = SDK + INTERRUPT.format(kind=kind)
    outcome = run_app(source, folder, {"_OTEL_GPU_STRICT": "0"}, prelude=prelude)
    assert outcome.stdout == "interrupted\n"
    assert re.fullmatch("(otel-gpu: sent .*\n)?", outcome.stderr)
    assert not journals(folder)
    return outcome.telemetry


@kinds
@pytest.mark.parametrize("moment", MOMENTS)
def test_an_interrupted_start_reaches_the_job_and_later_steps_arrive(tmp_path, kind, moment):
    set_up = "set_up()" if kind == "TimeoutError" else ""
    source = STARTING.format(events=MOMENTS[moment], set_up=set_up)
    telemetry = run_interrupted(source, kind, tmp_path)
    assert len(telemetry.named("work")) == step_count(telemetry) == 3


@kinds
def test_an_interrupted_instrument_can_be_repeated(tmp_path, kind):
    assert step_count(run_interrupted(INSTRUMENTING, kind, tmp_path)) == 3


@kinds
@pytest.mark.parametrize(("function", "recorded"), [("flush", 6), ("uninstrument", 3)])
def test_an_interrupted_delivery_loses_nothing(tmp_path, kind, function, recorded):
    telemetry = run_interrupted(DELIVERING.format(function=function), kind, tmp_path)
    assert len(telemetry.named("work")) == step_count(telemetry) == recorded


def test_a_start_that_needs_a_lock_of_the_jobs_holds_nothing_up_and_loses_nothing(tmp_path):
    source = """
        import sys, threading
        from otel_gpu.hosting import in_process_host
        in_process_host._START_SECONDS, held = 0.1, threading.Lock()

        def audit(event, _):
            if event == "fcntl.flock" and threading.get_ident() != threading.main_thread().ident:
                waited.set()
                with held:
                    pass

        waited = threading.Event()
        set_up()
        otel_gpu.instrument()
        sys.addaudithook(audit)
        with held:
            steps(3)
            assert waited.wait(60)
    """
    outcome = run_app(source, tmp_path)
    assert step_count(outcome.telemetry) == 3
    assert outcome.stderr == ""
