"""How much of one part of a run folder has been delivered."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import msgspec

from otel_gpu.errors import UserError
from otel_gpu_otlp.signals import Signal

FILE = "delivered.json"

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Progress(msgspec.Struct):
    position: _Count = 0  # of the first request that is not wholly delivered
    items: _Count = 0  # of that request, delivered already
    declined: bool = False  # no endpoint has a use for the rest, so it is not waiting for one
    rejected: _Count = 0  # items that the endpoint would not take, and that were passed over


class Ledger(msgspec.Struct):
    signals: dict[str, Progress] = {}
    # Added to every time sent so far, and so to the rest. None until something is delivered.
    shift: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    endpoints: list[str] = []  # the fingerprints of those that it is going to
    earlier: list[str] = []  # and of those that it all went to before

    def of(self, signal: Signal) -> Progress:
        return self.signals.setdefault(signal.name, Progress())

    @classmethod
    def load(cls, part: Path) -> Ledger:
        try:
            return msgspec.json.decode((part / FILE).read_bytes(), type=cls)
        except FileNotFoundError:
            return cls()
        except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise UserError(
                f"{part / FILE} is damaged ({error}): delete it to send everything again"
            ) from None
