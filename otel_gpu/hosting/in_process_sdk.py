"""The two changes that in-process hosting makes to the SDK, both undone by `uninstrument()`."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

from otel_gpu.errors import Guarding
from otel_gpu.job.patches import Patches

_PROVIDERS = {
    "opentelemetry.sdk.trace": "TracerProvider",
    "opentelemetry.sdk.metrics": "MeterProvider",
    "opentelemetry.sdk.logs": "LoggerProvider",
    "opentelemetry.sdk._logs": "LoggerProvider",
}
_JITTERING = (
    "opentelemetry.exporter.otlp.common.http",
    "opentelemetry.exporter.otlp.proto.grpc.exporter",
    "opentelemetry.exporter.otlp.proto.http._log_exporter",
    "opentelemetry.exporter.otlp.proto.http.metric_exporter",
    "opentelemetry.exporter.otlp.proto.http.trace_exporter",
)
_RESERVOIRS = "opentelemetry.sdk.metrics._internal.exemplar.exemplar_reservoir"


def precede_shutdowns(patches: Patches, deliver: Callable[[Any], None]) -> None:
    """Call `deliver` with each provider that is about to shut down.

    One made before now does that in an `atexit` handler that runs after ours. One made from now
    on registers this wrapper as its handler, and an explicit call comes through it too.
    """

    def install(name: str, module: ModuleType) -> None:
        owner = getattr(module, name)
        original = owner.shutdown

        @functools.wraps(original)
        def shutdown(provider: Any, *args: Any, **kwargs: Any) -> Any:
            with Guarding("delivering before shutdown"):
                deliver(provider)
            return original(provider, *args, **kwargs)

        patches.replace(owner, "shutdown", shutdown)

    for module, name in _PROVIDERS.items():
        patches.when_imported(module, functools.partial(install, name))


def spare_random(patches: Patches) -> None:
    """The OTLP exporters draw their jitter from `random`, over HTTP for every request.

    Those requests are made on our account, at no fixed moment, so a job that shuffles its data
    with a seeded `random` would stop being repeatable. The same goes for the SDK's choice of
    exemplars among our measurements.
    """

    def install(module: ModuleType) -> None:
        if vars(module).get("random") is random:
            patches.replace(module, "random", random.SystemRandom())
        if vars(module).get("randrange") is random.randrange:
            patches.replace(module, "randrange", random.SystemRandom().randrange)

    for module in (*_JITTERING, _RESERVOIRS):
        patches.when_imported(module, install)
