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
_SECTION = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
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


def main(chosen: list[str]) -> int:
    """The page says which benchmarks there are: each has a section between two comments."""
    names = [match[2] for match in _SECTION.finditer(PAGE.read_text(encoding="utf-8"))]
    if unknown := set(chosen) - set(names):
        raise SystemExit(f"no benchmark named {', '.join(sorted(unknown))}")
    missed = False
    for name in chosen or names:
        text = _machine() if name == "machine" else _table(name)
        missed |= "**missed**" in text
        page = PAGE.read_text(encoding="utf-8")
        if name != "machine" and f"<!-- machine -->\n{_machine()}" not in page:
            text += f"\nThis table is from another machine: {_machine()}"
        section = next(match for match in _SECTION.finditer(page) if match[2] == name)
        PAGE.write_text(page[: section.end(1)] + text + page[section.start(3) :], encoding="utf-8")
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
