"""Starts the programs that `.ci/install-backends` installs, on loopback."""

import contextlib
import os
import shutil
import subprocess

import pytest
import requests

from tests.support.commands import ROOT
from tests.support.waiting import until

# Every server here is on loopback, whatever proxy the developer has set.
http = requests.Session()
http.trust_env = False


def find(name):
    path = shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return path or pytest.skip(f"{name} is not installed: run .ci/install-backends")


@contextlib.contextmanager
def serving(name, arguments, folder, ready, env=None):
    """Run a server until the block ends. `ready` is a URL that answers once it is up."""
    log = folder / f"{name}.log"
    with log.open("wb") as output:
        server = subprocess.Popen(
            [find(name), *arguments],
            cwd=folder,
            env={"HOME": str(folder), **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )

    def is_up():
        assert server.poll() is None, log.read_text()
        with contextlib.suppress(requests.ConnectionError):
            return http.get(ready, timeout=30).ok

    try:
        until(is_up, name)
        yield
    finally:
        server.kill()
        server.wait()
