"""What an export is to send, given where each part of the folder has been before."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping

from otel_gpu_otlp.endpoint import Endpoint
from otel_gpu_otlp.signals import SIGNALS, Signal
from otel_gpu_otlp.survey import Survey


class Plan:
    def __init__(self, surveys: list[Survey], endpoints: Mapping[Signal, Endpoint]) -> None:
        self._surveys, self._endpoints = surveys, endpoints

    def _had_it_earlier(self, survey: Survey, signal: Signal) -> bool:
        return self._endpoints[signal].fingerprint in survey.store.ledger.earlier

    def _noted_in(self, signal: Signal) -> list[Survey]:
        fingerprint = self._endpoints[signal].fingerprint
        return [survey for survey in self._surveys if survey.store.ledger.knows(fingerprint)]

    def due(self, survey: Survey) -> dict[Signal, int]:
        return {
            signal: survey.undelivered[signal]
            for signal in self._endpoints
            if survey.undelivered[signal] and not self._had_it_earlier(survey, signal)
        }

    def left(self) -> Counter[Signal]:
        return sum((Counter(self.due(survey)) for survey in self._surveys), Counter())

    def rejected(self) -> Counter[Signal]:
        counts: Counter[Signal] = Counter()
        for survey in self._surveys:
            for signal in self._endpoints:
                if not self._had_it_earlier(survey, signal):
                    counts[signal] += survey.store.ledger.of(signal).rejected
        return counts

    def went_elsewhere(self) -> list[Signal]:
        """The signals of which these endpoints will lack some, though all has been delivered."""
        return [
            signal
            for signal, to in self._endpoints.items()
            if any(
                survey.items[signal] and survey.store.ledger.went_elsewhere(signal, to.fingerprint)
                for survey in self._surveys
            )
        ]

    def is_served(self, signal: Signal, survey: Survey) -> bool:
        """Whether its endpoint has taken the signal before, from this part or another."""
        return any(each is survey or each.items[signal] for each in self._noted_in(signal))

    def expects_nothing(self) -> bool:
        """Whether all that is due was declined before, and is for a server that took the rest."""
        takers = {to.origin for signal, to in self._endpoints.items() if self._noted_in(signal)}
        return all(
            survey.store.ledger.of(signal).declined and self._endpoints[signal].origin in takers
            for survey in self._surveys
            for signal in self.due(survey)
        )

    def begin_again_where_new(self) -> None:
        """A signal that waits for no endpoint goes whole to one that it has not been to."""
        new = {signal for signal in self._endpoints if not self._noted_in(signal)}
        waiting = {
            signal
            for survey in self._surveys
            for signal in self.due(survey)
            if not survey.store.ledger.of(signal).declined
        }
        all_new = new == self._endpoints.keys()
        if all_new and waiting:  # they stand in for the endpoints that failed
            return
        for survey in self._surveys:
            ledger = survey.store.ledger
            for signal in new - waiting:
                ledger.begin_again(signal, finished=not survey.undelivered[signal])
                survey.undelivered[signal] = survey.items[signal]
            under_way = any(survey.undelivered[s] and ledger.going_to(s) for s in SIGNALS)
            if all_new and not under_way:  # otherwise they join the rest, at the same times
                ledger.shift = None

    def choose_shifts(self, keep_time: bool) -> None:
        """What has begun to arrive keeps its shift, as does what ran beside it, in its traces."""
        begun = [survey for survey in self._surveys if survey.store.ledger.shift is not None]
        free = []
        for survey in self._surveys:
            partner = next((b for b in (survey, *begun) if b in begun and b.overlaps(survey)), None)
            if partner is None:
                free.append(survey)
            else:
                survey.store.shift = partner.store.ledger.shift or 0
        if free and not keep_time:
            shift = time.time_ns() - max(survey.last for survey in free)
            for survey in free:
                survey.store.shift = shift
