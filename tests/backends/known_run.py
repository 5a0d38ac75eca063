"""Runs `jobs/known_work.py` as two ranks under one launcher, on fake devices."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.fakes import cuda
from tests.fakes.nvml import MIB, FakeNvml, synthetic_gpu
from tests.support.commands import OTEL_GPU, environment
from tests.support.receiver import Receiver
from tests.support.waiting import until

_BOTH_RANKS = 'for rank in 0 1; do RANK=$rank LOCAL_RANK=$rank WORLD_SIZE=2 "$@" & done; wait'
# One from each of the senders' separate sources: the ranks, their allocators and the driver.
_HEARTBEATS = {"process.memory.usage": 2, "gpu.allocator.allocated": 2, "hw.power": 2}


@dataclass
class KnownRun:
    requests: list
    # Epoch seconds of quiet moments, either side of the measured part.
    start: float
    end: float


def _fresh_moment(receiver):
    """A time by which every series has reported what was true at this call."""
    since = time.time_ns()

    def reported(telemetry):
        return all(
            sum(point.time > since for point in telemetry.latest(name)) >= count
            for name, count in _HEARTBEATS.items()
        )

    receiver.wait_for(reported)
    return time.time()


def _age(nvml):
    """What happens to the devices during the measured part."""
    for index, gpu in enumerate(nvml.gpus):
        nvml.change(index, energy_mj=gpu["energy_mj"] + 1_500_000)
    nvml.change(1, ecc_1=3)
    nvml.throttle(1, megahertz=900)
    nvml.raise_xid(1, 63)


def record(folder):
    gpus = [
        synthetic_gpu(index, uuid=cuda.uuid_of(index), total=16_384 * MIB, used=used * MIB)
        for index, used in enumerate((9_216, 14_336))
    ]
    nvml, fake_cuda = FakeNvml(folder, gpus), cuda.environment()
    libraries = os.pathsep.join(env["LD_LIBRARY_PATH"] for env in (nvml.environment, fake_cuda))
    settings = {
        **nvml.environment,
        **fake_cuda,
        "LD_LIBRARY_PATH": libraries,
        "OTEL_GPU_RUN_ID": "known",
        "OTEL_METRIC_EXPORT_INTERVAL": "250",
        "OTEL_GPU_HEALTH_INTERVAL": "0.1",
        "OTEL_GPU_MEMORY_INTERVAL": "0.1",
    }
    job = Path(__file__).with_name("jobs") / "known_work.py"
    command = [OTEL_GPU, "run", "sh", "-c", _BOTH_RANKS, "sh", sys.executable, job]

    with Receiver() as receiver:
        env = environment(folder, receiver.environment | settings)
        launcher = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True)

        def reach(stage):
            def is_reached():
                assert launcher.poll() is None, "the job ended early"
                return len(list(folder.glob(f"{stage}-?"))) == 2

            until(is_reached, stage, timeout=300)
            _fresh_moment(receiver)
            return _fresh_moment(receiver)

        try:
            start = reach("ready")
            _fresh_moment(receiver)
            _age(nvml)
            (folder / "after-ready").touch()
            end = reach("done")
            _fresh_moment(receiver)
            (folder / "after-done").touch()
            assert launcher.wait() == 0
        finally:
            if launcher.poll() is None:
                os.killpg(launcher.pid, 9)
                launcher.wait()
    return KnownRun(receiver.requests, start, end)
