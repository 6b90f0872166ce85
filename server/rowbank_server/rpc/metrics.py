"""Prometheus metrics (docs/operations.md lists them)."""

import functools
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from prometheus_client import ProcessCollector, disable_created_metrics, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.metrics import Counter, Histogram
from prometheus_client.registry import Collector, CollectorRegistry

from rowbank_proto.errors import InvalidInput
from rowbank_proto.v1 import shard_pb2 as pb

from .ports import as_grpc_listens

_TIERS = ("hot", "warm", "cold")
_LATENCIES = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_LABELLED_RANKS = 1024  # Higher ranks share one label, so that labels cannot grow without end.

_Family = type[GaugeMetricFamily] | type[CounterMetricFamily]
# From the shard's figures `<tier>_<name>`.
_BY_TIER: dict[str, tuple[_Family, str]] = {
    "rows": (GaugeMetricFamily, "Stored rows; each column slice of a row counts"),
    "bytes": (GaugeMetricFamily, "Memory in use, or RocksDB's files"),
    "budget_bytes": (GaugeMetricFamily, "The tier's budget"),
    "hits": (CounterMetricFamily, "Requested rows found in the tier"),
    "evictions": (CounterMetricFamily, "Rows that left the tier to make room"),
}
_PLAIN: dict[str, tuple[_Family, str]] = {
    "requested_rows": (CounterMetricFamily, "Distinct rows of each lookup"),
    "cold_reads": (CounterMetricFamily, "Rows asked of RocksDB"),
    "cold_writes": (CounterMetricFamily, "Rows written to RocksDB"),
    "log_bytes": (GaugeMetricFamily, "The log's size on disk"),
    "staged_bytes": (GaugeMetricFamily, "Steps that await their commit"),
    "recovery_points": (CounterMetricFamily, "Recovery points taken"),
    "recovery_point_pause_seconds": (GaugeMetricFamily, "The longest slice of the last one"),
}
_PAIR = {
    "pair_primary": "1 if this server is its pair's primary",
    "pair_in_sync": "1 while the pair has a standby that is in sync",
    "pair_peer_up": "1 if the other server answers",
    "pair_lag_changes": "The changes that a standby which is not in sync has yet to apply",
    "pair_arbiter_up": "1 if etcd answers, and has the pair's record",
    "pair_generation": "Rises with every change of the pair's roles",
}


def _anonymous_bytes() -> int | None:
    """Resident memory less the mapped files, whose pages Linux takes back when it needs them."""
    try:
        status = Path("/proc/self/status").read_bytes()
    except OSError:
        return None
    sizes = re.findall(rb"^Rss(?:Anon|Shmem):\s*(\d+) kB", status, re.MULTILINE)
    return 1024 * sum(map(int, sizes)) if sizes else None


class Metrics(Collector):
    def __init__(self) -> None:
        disable_created_metrics()  # Each counter would have a second series that nobody reads.
        self._registry = registry = CollectorRegistry()
        registry.register(self)  # First, so that a scrape counts every call before it reads.
        self._read_stats: Callable[[], pb.ShardStats | None] = lambda: None
        self.pair: tuple[str, Callable[[], dict[str, float]]] = ("", dict)  # Its name and figures.
        self._uncounted: deque[tuple[str, str, str, float, int, int]] = deque()
        self._counting = threading.Lock()
        text, labels = "Message bytes", ["direction"]
        wire = Counter("rowbank_wire_bytes", text, labels, registry=registry)
        self._received, self._sent = wire.labels("received"), wire.labels("sent")
        text = "Calls, by what carried them"
        calls = Counter("rowbank_transport_calls", text, ["transport"], registry=registry)
        self._carried = {name: calls.labels(name) for name in ("grpc", "tcp", "shm")}
        text = "Time to answer a call, waiting for other ranks included"
        self._latency = Histogram(
            "rowbank_call_seconds", text, ["method"], buckets=_LATENCIES, registry=registry
        )
        self._latency_of = functools.cache(self._latency.labels)
        self._errors = Counter(
            "rowbank_call_errors", "Calls refused", ["method", "error"], registry=registry
        )
        text = "Time that calls spent waiting for the rank"
        self._waits = Counter("rowbank_rank_wait_seconds", text, ["rank"], registry=registry)

    def call(
        self, transport: str, method: str, outcome: str, seconds: float, received: int, sent: int
    ) -> None:
        """Note a call. Its reply does not wait for the counting, which is left to `count_calls`."""
        self._uncounted.append((transport, method, outcome, seconds, received, sent))

    def count_calls(self) -> None:
        with self._counting:
            while self._uncounted:
                transport, method, outcome, seconds, received, sent = self._uncounted.popleft()
                self._latency_of(method).observe(seconds)
                self._carried[transport].inc()
                self._received.inc(received)
                self._sent.inc(sent)
                if outcome != "ok":
                    self._errors.labels(method, outcome).inc()

    def waited(self, ranks: list[int], seconds: float) -> None:
        for label in {rank if rank < _LABELLED_RANKS else "other" for rank in ranks}:
            self._waits.labels(label).inc(seconds)

    def serve(self, host: str, port: int, read_stats: Callable[[], pb.ShardStats | None]) -> int:
        """Start the HTTP endpoint on its own thread, and return its port."""
        self._read_stats = read_stats
        ProcessCollector(registry=self._registry)
        try:
            return start_http_server(port, as_grpc_listens(host), self._registry)[0].server_port
        except OSError as error:
            raise InvalidInput(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None

    def collect(self) -> Iterator[Metric]:
        self.count_calls()
        if (size := _anonymous_bytes()) is not None:
            text = "Host memory in use, without mapped files"
            yield GaugeMetricFamily("rowbank_anonymous_memory_bytes", text, size)
        for name, value in self.pair[1]().items():
            gauge = GaugeMetricFamily(f"rowbank_{name}", _PAIR[name], labels=["pair"])
            gauge.add_metric([self.pair[0]], value)
            yield gauge
        stats = self._read_stats()
        yield GaugeMetricFamily("rowbank_serving", "0 while recovering", int(stats is not None))
        if stats is None:
            return
        for name, (kind, text) in _BY_TIER.items():
            family = kind(f"rowbank_tier_{name}", text, labels=["tier"])
            for tier in _TIERS:
                if f"{tier}_{name}" in stats.values:
                    family.add_metric([tier], stats.values[f"{tier}_{name}"])
            yield family
        for name, (kind, text) in _PLAIN.items():
            yield kind(f"rowbank_{name}", text, stats.values[name])
        labels = ["rowbank_namespace", "table"]  # Kubernetes' scrapers set "namespace" themselves.
        rows = GaugeMetricFamily("rowbank_table_rows", "Stored rows", labels=[*labels, "tier"])
        steps = GaugeMetricFamily("rowbank_table_step", "Updates applied", labels=labels)
        text = "How far a mirror's table is behind its source"
        lag_steps = GaugeMetricFamily("rowbank_mirror_lag_steps", text, labels=labels)
        lag_seconds = GaugeMetricFamily("rowbank_mirror_lag_seconds", text, labels=labels)
        for table in stats.tables:
            if table.HasField("lag_steps"):
                lag_steps.add_metric([table.namespace, table.name], table.lag_steps)
                lag_seconds.add_metric([table.namespace, table.name], table.lag_seconds)
            steps.add_metric([table.namespace, table.name], table.step)
            for tier, count in zip(_TIERS, (table.hot_rows, table.warm_rows, table.cold_rows)):
                rows.add_metric([table.namespace, table.name, tier], count)
        yield from (rows, steps, lag_steps, lag_seconds)
