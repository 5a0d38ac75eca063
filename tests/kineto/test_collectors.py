"""PyTorch's own CUPTI collectors, which need a GPU: stand-ins take their modules' names."""

import json
from pathlib import Path

import pytest
import torch

from otel_gpu_torch.windows.kineto import COLLECTORS
from tests.support.commands import ROOT, run_script

STAND_IN = """
class {name}:
    def start(self, state, fails=False):
        if fails:
            raise RuntimeError("libcupti is too old")
        return state()

    def stop(self):
        pass
"""

JOB = """
import importlib, json, torch
from otel_gpu.job import session, window_schedule
from tests.fakes.capture import FakeCapture
window_schedule.Schedule.passes, window_schedule.Schedule.due = lambda *_: True, 0
recorder, model, windows = session.current().recorder, torch.nn.Linear(2, 2), []
recorder.captures.append(capture := FakeCapture())

def state():
    windows.clear()
    for _ in range(4):
        model(torch.ones(2))
    return dict(windows=any(windows), capture=not capture.holders)

model.register_forward_hook(lambda *_: windows.append(recorder.window_open))
torch.profiler.__path__.insert(0, "stand_ins")
collector, seen = importlib.import_module({module!r}).{name}(), {{}}
try:
    collector.start(state, fails=True)
except RuntimeError:
    seen["refused"] = state()
{start}
seen["running"] = state()
collector.stop()
seen["stopped"] = state()
print(json.dumps(seen))
"""
ALONE = 'seen["starting"] = collector.start(state)'
IN_A_PROFILE = f"with torch.profiler.profile():\n    {ALONE}"
ON, OFF = {"windows": True, "capture": True}, {"windows": False, "capture": False}


@pytest.mark.parametrize("start", [ALONE, IN_A_PROFILE], ids=["alone", "in_a_profile"])
@pytest.mark.parametrize("module", COLLECTORS)
def test_capture_and_windows_make_way_for_a_collector(tmp_path, module, start):
    name, gives_back = COLLECTORS[module]
    file = tmp_path.joinpath("stand_ins", *module.split(".")[2:]).with_suffix(".py")
    file.parent.mkdir(parents=True)
    (file.parent / "__init__.py").touch()
    file.write_text(STAND_IN.format(name=name))
    source = JOB.format(module=module, name=name, start=start)
    outcome = run_script(source, tmp_path, {"OTEL_GPU_OPERATORS": "1", "PYTHONPATH": str(ROOT)})
    afterwards = ON if gives_back else OFF
    expected = {"refused": ON, "starting": OFF, "running": OFF, "stopped": afterwards}
    assert json.loads(outcome.stdout) == expected
    assert outcome.stderr.count("keeps CUPTI") == (not gives_back)


def test_this_pytorchs_collector_is_known():
    """By its source, since importing it needs cupti-python."""
    site = Path(torch.__file__).parents[1]
    sources = {
        ".".join(file.relative_to(site).with_suffix("").parts): file.read_text()
        for file in (site / "torch" / "profiler").rglob("*.py")
    }
    found = {name: text for name, text in sources.items() if "def register_callbacks(" in text}
    assert len(found) == (torch.__version__ >= "2.13")
    for module, source in found.items():
        name, gives_back = COLLECTORS[module]
        assert all(part in source for part in (f"class {name}:", "def start(", "def stop("))
        assert gives_back == ("user_defined_records" not in source)
