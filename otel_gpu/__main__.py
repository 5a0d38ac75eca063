"""Starts the `otel-gpu` command, as does `python -m otel_gpu`."""

import os
import sys


def _prefer_own_packages() -> None:
    """`PYTHONPATH` is the job's, and may hide our dependencies with its own.

    Unless we were found there, an environment of ours has the right ones.
    """
    given = set(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    if os.environ.get("PYTHONPATH") and sys.prefix != sys.base_prefix and home not in given:
        sys.path.sort(key=lambda entry: os.path.abspath(entry) in given)


def main() -> None:
    _prefer_own_packages()
    from otel_gpu.cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
