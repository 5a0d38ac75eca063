"""When CUPTI traces: hours of it on a made-up clock, then real jobs on the fake GPU."""

import itertools
import random

import pytest

import hatch_build
from otel_gpu.kinds import CaptureState
from otel_gpu.settings import Settings
from otel_gpu_cuda import library
from tests.cuda.support import (
    PROGRAMS,
    build_with_library,
    dropped,
    kernel_names,
    one,
    run_job,
    run_unstalled_job,
    warnings,
)
from tests.fakes import cuda
from tests.support.commands import run

HOUR = 3600


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """Gives the start, end and state of each period, for (seconds, rate, pace) in turn."""
    folder, native = tmp_path_factory.mktemp("duty"), hatch_build.SOURCES
    (folder / "generated.h").write_text(hatch_build.header())
    sources = (PROGRAMS / "duty.c", native / "duty.c", native / "base.c")
    checked = ("-fsanitize=undefined", "-fno-sanitize-recover=all")
    program = cuda.compile_c(folder / "duty", f"-I{native}", *checked, *sources)

    def periods(*stretches, wall=1.8e9, wanted_until=0, **settings):
        options = library.options(Settings(**settings).for_job(folder))
        load = [",".join(map(str, stretch)) for stretch in stretches]
        said = run([program, options, str(wall), str(wanted_until), *load], folder).stdout
        changes = [tuple(map(float, line.split())) for line in said.splitlines()]
        pairs = itertools.pairwise(changes)
        return [(a, b, state) for (a, state), (b, _) in pairs if state != CaptureState.OFF]

    return periods


def seconds(periods):
    return sum(end - start for start, end, _ in periods)


@pytest.mark.parametrize(
    ("rate", "settings"), [(2400, {}), (10**5, {"duty_cycle": 1}), (10**5, {"detail": "full"})]
)
def test_capture_is_always_on_if_it_is_cheap_or_asked_for(traced, rate, settings):
    assert traced((HOUR, rate, 0.01), **settings) == [(0, HOUR, CaptureState.ON)]


def test_bursts_that_average_out_are_captured_whole(traced):
    assert len(traced(*[(4, 30_000, 0.01), (56, 0, 0.01)] * 60)) == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_launch_bound_job_keeps_to_the_budget_and_has_whole_steps(traced, seed):
    choose = random.Random(seed)
    rate, pace = 10 ** choose.uniform(3.7, 5), 10 ** choose.uniform(-3, 1)
    first, notice, *windows, _ = traced((8 * HOUR, rate, pace), wall=choose.uniform(1e9, 2e9))
    assert (first[2], notice[2]) == (CaptureState.ON, CaptureState.SAMPLING)
    assert seconds([first]) * rate >= 300_000
    assert {state for _, _, state in windows} == {CaptureState.SAMPLING}
    assert min(end - start for start, end, _ in windows) >= 2 * pace
    assert 250 <= seconds(windows) * rate / (8 * HOUR) <= 1300


def test_capture_is_steady_again_once_the_job_is_not_launch_bound(traced):
    *_, window, last = traced((100, 30_000, 0.01), (200, 100, 0.01))
    assert window[1:] == (last[0], CaptureState.SAMPLING)
    assert last[0] < 200
    assert last[1:] == (pytest.approx(300, abs=0.3), CaptureState.ON)


@pytest.mark.parametrize("settings", [{}, {"duty_cycle": 0.1}])
def test_ranks_that_began_apart_are_traced_together(traced, settings):
    def starts(delay, rate):
        periods = traced((HOUR, rate, 0.01), wall=1.8e9 + delay, **settings)
        return {round(start + delay, 2) for start, _, _ in periods if 100 < start + delay < HOUR}

    assert set() < starts(7.3, 35_000) <= starts(0, 25_000)


@pytest.mark.parametrize(("pace", "window"), [(0, 2), (0.9, 2), (3, 8), (1000, 64)])
def test_a_fixed_share_is_kept_with_windows_that_hold_a_step(traced, pace, window):
    periods = traced((10 * HOUR, 100, pace), duty_cycle=0.1)
    assert {round(end - start, 3) for start, end, _ in periods[2:-1]} == {window}
    assert seconds(periods) == pytest.approx(HOUR, rel=0.03)


@pytest.mark.parametrize("share", [1e-300, 0.9999])
def test_the_most_extreme_shares_overflow_nothing(traced, share):
    assert seconds(traced((HOUR, 100, 1000), duty_cycle=share)) == pytest.approx(
        share * HOUR, abs=70
    )


@pytest.mark.parametrize("settings", [{}, {"duty_cycle": 0.1}])
def test_no_rest_begins_while_detail_is_asked_for(traced, settings):
    periods = traced((200, 30_000, 0.01), wanted_until=100, **settings)
    assert seconds(period for period in periods if period[0] < 100) == pytest.approx(100, abs=2.1)


def test_a_launch_bound_job_is_sampled_says_so_and_answers_otel_gpu_detail(tmp_path):
    source = """
    import subprocess, sys
    gpu.initialise()
    while gpu.is_traced():
        with otel_gpu.scope("launching"):
            for _ in range(5000):
                gpu.launch("tiny", 100), sum(range(500))
            gpu.synchronize()
    with otel_gpu.scope("resting"):
        gpu.launch("unseen"), gpu.synchronize()
    subprocess.run([sys.executable, "-m", "otel_gpu", "detail", "--pid", str(os.getpid()), "60"])
    until(gpu.is_traced), capture.flush()
    with otel_gpu.scope("asked"):
        gpu.launch("seen"), gpu.synchronize()
    """
    roomy = {"OTEL_GPU_DEVICE_BUFFER_BYTES": str(64 << 20)}
    outcome = run_job(source, tmp_path, roomy, detail="summary")
    found = outcome.telemetry
    assert len(warnings(outcome, "OTEL_GPU_DUTY_CYCLE=1")) == 1
    assert "in the sampled windows" in outcome.stderr
    assert "gpu.kernel.count" not in one(found, "resting").attributes
    assert one(found, "asked")["gpu.capture.sampled"]
    assert "seen" in kernel_names(found)
    assert found.total("gpu.kernel.launches") > 300_000
    assert not dropped(found)


def test_only_launches_that_a_gpu_waited_for_are_charged(tmp_path):
    program = build_with_library("awaited", tmp_path)

    def awaited(kernels):
        command = [program, cuda.REAL_CUPTI_12, tmp_path / "journal", *kernels.split()]
        return int(run(command, tmp_path).stdout)

    assert awaited("0,0,2,1 0,20,22,2 0,40,42,3") == 3
    assert awaited("0,0,18,1 0,20,38,2 0,40,58,3") == 1, "queued behind each other"
    assert awaited("0,0,2,1 0,20,22,1 0,40,42,1") == 1, "the nodes of one graph"
    assert awaited("0,0,99,1 0,20,22,2 0,40,42,3") == 1, "beside another stream's"
    assert awaited("1,0,99,1 0,20,22,2 0,40,42,3") == 3, "beside another device's"


def test_windows_grow_to_hold_long_calls(tmp_path):
    source = """
        gpu.initialise()
        with otel_gpu.step():
            gpu.launch("kernel"), time.sleep(1.1)
        otel_gpu.flush(), time.sleep(0.5)
        until(lambda: not gpu.is_traced())
        until(gpu.is_traced)
        time.sleep(2.25)
        print(gpu.is_traced())
    """
    assert run_unstalled_job(source, tmp_path, {"OTEL_GPU_DUTY_CYCLE": "0.8"}).stdout == "True\n"


ONE_WINDOW = {"OTEL_GPU_DUTY_CYCLE": "1e-9"}
UNTIL_IT_RESTS = """
        with otel_gpu.step():
            gpu.launch("long_ago"), gpu.synchronize()
        until(lambda: not gpu.is_traced())
"""


@pytest.mark.parametrize(("work", "hangs"), [('gpu.launch("busy")', 0), ("pass", 1)])
def test_capture_wakes_to_tell_a_long_step_from_a_hang(tmp_path, work, hangs):
    source = f"""
        with otel_gpu.step():
            for _ in range(100):
                {work}
                time.sleep(0.1)
    """
    outcome = run_job(
        UNTIL_IT_RESTS + source, tmp_path, ONE_WINDOW | {"OTEL_GPU_HANG_SECONDS": "4"}
    )
    assert len(outcome.telemetry.findings("hang")) == hangs


def test_a_crash_in_a_rest_names_no_kernel_and_the_totals_are_marked_without_spans(tmp_path):
    source = """
        with otel_gpu.step():
            gpu.launch("unseen"), gpu.synchronize()
            os.kill(os.getpid(), 9)
    """
    variables = ONE_WINDOW | {"OTEL_TRACES_SAMPLER": "always_off"}
    outcome = run_job(UNTIL_IT_RESTS + source, tmp_path, variables, status=-9)
    (crash,) = warnings(outcome, "was killed by SIGKILL")
    assert "last kernel" not in crash
    assert "in the sampled windows" in outcome.stderr
