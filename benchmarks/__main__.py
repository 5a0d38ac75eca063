"""Runs each benchmark in a process of its own, and writes the results into the performance page.

With names as arguments, only those are run, and only their rows are replaced.
"""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_SECTION = re.compile(r"(<!-- (\w+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)
_ELSEWHERE = "\nThis table is from another machine: "
_HEADER = "| Measure | Result | Target | Figures |\n|---|---|---|---|\n"


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("torch", "jax", "numpy", "opentelemetry-sdk")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    processor = model[1] if model else platform.machine()
    return (
        f"{os.cpu_count()} cores of {processor}; Python {platform.python_version()}, {versions}.\n"
    )


def _table(name: str) -> str:
    command = [sys.executable, "-m", f"benchmarks.{name}"]
    rows = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    if not rows.startswith("|"):
        raise SystemExit(f"benchmarks.{name} gave no result")
    print(rows, end="", flush=True)
    return _HEADER + rows


def _rewritten(page: str, name: str, text: str) -> str:
    """The page with one section replaced. A table from a machine other than the page's says so."""
    bodies = {match[2]: match[3] for match in _SECTION.finditer(page)}
    before = bodies["machine"]
    bodies[name] = text if name == "machine" else text + _ELSEWHERE + _machine()

    def section(match: re.Match[str]) -> str:
        body, _, machine = bodies[match[2]].partition(_ELSEWHERE)
        if match[2] != "machine" and (machine := machine or before) != bodies["machine"]:
            body += _ELSEWHERE + machine
        return match[1] + body + match[4]

    return _SECTION.sub(section, page)


def main(chosen: list[str]) -> int:
    """The page says which benchmarks there are: each has a section between two comments."""
    names = [match[2] for match in _SECTION.finditer(PAGE.read_text(encoding="utf-8"))]
    if unknown := set(chosen) - set(names):
        raise SystemExit(f"no benchmark named {', '.join(sorted(unknown))}")
    missed = False
    for name in chosen or names:
        text = _machine() if name == "machine" else _table(name)
        missed |= "**missed**" in text
        PAGE.write_text(_rewritten(PAGE.read_text(encoding="utf-8"), name, text), encoding="utf-8")
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
