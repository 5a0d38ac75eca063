"""Waits on a condition, never for a fixed time."""

import time


def until(condition, what="a condition", timeout=120, pause=0.02):
    """What `condition` gives, as soon as that is true."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause)
    return result
