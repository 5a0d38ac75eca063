"""A real Prometheus, fed OTLP through vmagent, since Debian's build has no OTLP receiver.

vmagent renames the metrics, so our dashboards' names are checked by code that is not ours.
Prometheus answers the queries: VictoriaMetrics' dialect forgives what PromQL does not.
"""

import contextlib
import time
from dataclasses import dataclass

from tests.backends.programs import http, serving
from tests.support.ports import free_port
from tests.support.receiver import Receiver
from tests.support.telemetry import REQUESTS, attributes
from tests.support.waiting import until


@dataclass
class Sample:
    labels: dict
    value: float


def _as_prometheus_takes_it(body):
    """Of the resource, Prometheus keeps `job` and `instance`, where vmagent would keep it all."""
    request = REQUESTS["metrics"].FromString(body)
    for group in request.resource_metrics:
        resource = attributes(group.resource.attributes)
        job = "/".join(filter(None, (resource.get("service.namespace"), resource["service.name"])))
        del group.resource.attributes[:]
        for key, value in (("job", job), ("instance", resource["service.instance.id"])):
            group.resource.attributes.add(key=key).value.string_value = value
    return request.SerializeToString()


class Prometheus:
    """Give `environment` to the job. Each query first has Prometheus store all that was sent."""

    def __init__(self, receiver, agent, url):
        self.receiver, self.environment, self.url = receiver, receiver.environment, url
        self._agent, self._requests = agent, 0

    def add(self, requests):
        """Take the (signal, body) pairs that another receiver was sent."""
        self.receiver.requests.extend(requests)

    def query(self, expression, at=None):
        """An instant query, at a time in epoch seconds or now."""
        result = self._ask("query", query=expression, time=at)["result"]
        return [Sample(series["metric"], float(series["value"][1])) for series in result]

    def by(self, label, expression, at=None):
        """The values by one label, which must tell the series apart."""
        samples = self.query(expression, at)
        values = {sample.labels.get(label): sample.value for sample in samples}
        assert len(values) == len(samples), samples
        return values

    def query_range(self, expression, start, end, step):
        return self._ask("query_range", query=expression, start=start, end=end, step=step)["result"]

    def label_values(self, label, selector):
        return self._ask(f"label/{label}/values", **{"match[]": selector})

    def _ask(self, path, **parameters):
        self._store()
        return self._get(path, parameters)

    def _get(self, path, parameters):
        answer = http.get(f"{self.url}/api/v1/{path}", params=parameters, timeout=60)
        assert answer.ok, f"{parameters}: {answer.text}"
        return answer.json()["data"]

    def _store(self):
        fresh = self.receiver.requests[self._requests :]
        if not fresh:
            return
        self._requests += len(fresh)
        for signal, body in fresh:
            if signal == "metrics":
                http.post(
                    f"{self._agent}/opentelemetry/v1/metrics",
                    data=_as_prometheus_takes_it(body),
                    headers={"Content-Type": "application/x-protobuf"},
                    timeout=60,
                ).raise_for_status()
        # One queue keeps the order, so this arrives last.
        marker = f'forwarded{{requests="{self._requests}"}}'
        line = f"{marker} 1 {time.time_ns() // 10**6}\n"
        http.post(f"{self._agent}/api/v1/import/prometheus", data=line, timeout=60)
        until(lambda: self._get("query", {"query": marker})["result"], "the last point")
        refusals = http.get(f"{self._agent}/metrics", timeout=60).text.splitlines()
        dropped = [row for row in refusals if row.startswith("vmagent_remotewrite_packets_dropped")]
        assert [row.split()[-1] for row in dropped] == ["0"], "Prometheus refused some points"


@contextlib.contextmanager
def running_prometheus(folder, suffixes=True):
    """Without `suffixes`, names get neither a unit nor `_total`, as in Mimir by default."""
    own, agent = (f"127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "prometheus.yml").write_text("")
    server_flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={own}",
        "--web.enable-remote-write-receiver",
    ]
    agent_flags = [
        f"-httpListenAddr={agent}",
        f"-remoteWrite.url=http://{own}/api/v1/write",
        "-remoteWrite.forcePromProto",
        "-remoteWrite.queues=1",
        "-remoteWrite.flushInterval=100ms",
        "-sortLabels",
        "-opentelemetry.usePrometheusNaming" if suffixes else "-usePromCompatibleNaming",
    ]
    with (
        serving("prometheus", server_flags, folder, f"http://{own}/-/ready"),
        serving("vmagent", agent_flags, folder, f"http://{agent}/health"),
        Receiver() as receiver,
    ):
        yield Prometheus(receiver, f"http://{agent}", f"http://{own}")
