"""A real Jaeger behind a bridge from OTLP/HTTP."""

import contextlib
import json
import re
import time
from dataclasses import dataclass, field

from tests.backends import jaeger_thrift
from tests.backends.browser import open_tab
from tests.backends.programs import http, serving
from tests.support.ports import free_port
from tests.support.receiver import Receiver
from tests.support.telemetry import REQUESTS
from tests.support.waiting import until

_LISTENERS = (
    "admin.http.host-port",
    "collector.http-server.host-port",
    "query.http-server.host-port",
    "collector.grpc-server.host-port",
    "query.grpc-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
)
_SAVED = re.compile(r'^jaeger_spans_saved_by_svc_total\{.*result="ok".*\} (\S+)$', re.M)


@dataclass
class Span:
    """A span as Jaeger's query API returns it. Times are in microseconds."""

    name: str
    id: str
    parent: str  # "" for a root
    start: int
    duration: int
    tags: dict
    logs: list  # of each event's fields, with its name under "event"
    links: list  # of (trace, span)
    warnings: list  # Jaeger's, such as of a missing parent
    service: str
    process: dict = field(repr=False)

    @property
    def type(self):
        return self.tags.get("gpu.span.type")


@dataclass
class Trace:
    id: str
    spans: list  # by start

    @property
    def root(self):
        (root,) = [span for span in self.spans if not span.parent]
        return root

    def of_type(self, *types):
        return [span for span in self.spans if span.type in types]

    def children(self, parent):
        return [span for span in self.spans if span.parent == parent.id]

    def orphans(self):
        known = {"", *(span.id for span in self.spans)}
        return [span for span in self.spans if span.parent not in known]


def _pairs(tags):
    return {tag["key"]: tag["value"] for tag in tags or ()}


def _span(span, process):
    references = span["references"] or ()
    return Span(
        span["operationName"],
        span["spanID"],
        next((ref["spanID"] for ref in references if ref["refType"] == "CHILD_OF"), ""),
        span["startTime"],
        span["duration"],
        _pairs(span["tags"]),
        [_pairs(log["fields"]) for log in span["logs"] or ()],
        [(ref["traceID"], ref["spanID"]) for ref in references if ref["refType"] != "CHILD_OF"],
        span["warnings"] or [],
        process["serviceName"],
        _pairs(process["tags"]),
    )


def _trace(trace):
    spans = [_span(span, trace["processes"][span["processID"]]) for span in trace["spans"]]
    return Trace(trace["traceID"], sorted(spans, key=lambda span: (span.start, -span.duration)))


class Jaeger:
    """Give `environment` to the job. Each query first has Jaeger store all that was sent."""

    def __init__(self, receiver, admin, collector, url):
        self.receiver, self.environment, self.url = receiver, receiver.environment, url
        self._admin, self._collector = admin, collector
        self._requests = self._spans = 0

    def traces(self, service, operation=None, tags=None, **search):
        """Search the last hour, as the UI does. Oldest first."""
        now = time.time_ns() // 1000
        search = {"start": now - 3600 * 10**6, "end": now + 10**6, "limit": 10_000} | search
        search |= {"service": service, "operation": operation, "tags": tags and json.dumps(tags)}
        traces = [_trace(trace) for trace in self._get("traces", search)]
        return sorted(traces, key=lambda trace: trace.spans[0].start)

    def trace(self, trace_id):
        return _trace(self._get(f"traces/{trace_id}")[0])

    @contextlib.contextmanager
    def show(self, browser, trace_id, **options):
        """The trace's page in Jaeger's UI, as a Playwright page."""
        self._store()
        with open_tab(browser, f"{self.url}/trace/{trace_id}", **options) as tab:
            tab.page.wait_for_selector(".span-row")
            yield tab.page

    def screenshot(self, browser, trace_id, path, **options):
        with self.show(browser, trace_id, **options) as page:
            page.screenshot(path=path)

    def _get(self, path, parameters=None):
        self._store()
        answer = http.get(f"{self.url}/api/{path}", params=parameters, timeout=120)
        assert answer.ok, answer.text
        return answer.json()["data"] or []

    def _store(self):
        for signal, body in self.receiver.requests[self._requests :]:
            self._requests += 1
            if signal == "traces":
                for group in REQUESTS[signal].FromString(body).resource_spans:
                    self._post(group)
        until(lambda: self._saved() == self._spans, "Jaeger to store every span")

    def _post(self, group):
        spans = [span for scope in group.scope_spans for span in scope.spans]
        self._spans += len(spans)
        http.post(
            f"{self._collector}/api/traces",
            data=jaeger_thrift.batch(group.resource, spans),
            headers={"Content-Type": "application/x-thrift"},
            timeout=120,
        ).raise_for_status()

    def _saved(self):
        return sum(map(float, _SAVED.findall(http.get(f"{self._admin}/metrics", timeout=30).text)))


@contextlib.contextmanager
def running_jaeger(folder):
    addresses = [f"127.0.0.1:{free_port()}" for _ in _LISTENERS]
    flags = [f"--{flag}={address}" for flag, address in zip(_LISTENERS, addresses, strict=True)]
    # Its queue drops what does not fit, and its agent would call the collector's default port.
    flags += ["--collector.queue-size=1000000", f"--reporter.grpc.host-port={addresses[3]}"]
    admin, collector, query = (f"http://{address}" for address in addresses[:3])
    with (
        serving("jaeger-all-in-one", flags, folder, admin, {"JAEGER_DISABLED": "true"}),
        Receiver() as receiver,
    ):
        yield Jaeger(receiver, admin, collector, query)
