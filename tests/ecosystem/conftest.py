import pytest
from opentelemetry import context

from otel_gpu import errors


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())


@pytest.fixture(autouse=True)
def no_current_span():
    """Tests of unbalanced scopes, earlier in this process, may have left one."""
    token = context.attach(context.Context())
    yield
    context.detach(token)
