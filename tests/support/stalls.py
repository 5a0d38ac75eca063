"""For tests of what otel-gpu makes of a job's timing, which a stalled machine changes.

It is a measured stall that gets a job run again, and never a failed assertion.
"""

ATTEMPTS = 5
# The least excess that makes a step slow.
STALL_NS = 250_000_000


def undisturbed(run, stalled):
    """The first outcome of `run` that was not `stalled`. One that always is must pass as it is."""
    for _ in range(ATTEMPTS):
        outcome = run()
        if not stalled(outcome):
            break
    return outcome


def has_long_step(outcome, planted=None):
    """`planted` gives the seconds that iterations are meant to take. The first two warm up."""
    meant = planted or {}
    return any(
        step.end - step.start - meant.get(step["dl.iteration"], 0) * 1e9 > STALL_NS
        for step in outcome.telemetry.of_type("step")
        if step["dl.iteration"] >= 2
    )
