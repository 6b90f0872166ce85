"""A server's life: listen, recover, serve, stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import time
from concurrent.futures import TimeoutError as WorkerTimeout
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rowbank_proto.errors import Error, InvalidInput, StorageError
from rowbank_proto.network import GRPC_OPTIONS, SERVICE
from rowbank_proto.sizes import format_size
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.pair_pb2 import PairStatus

from ..pair.arbiter import Arbiter
from ..pair.member import Member
from ..pair.peer import Peer
from ..recovery.directory import DataDirectory
from ..rpc.access import Access
from ..rpc.grpc_transport import grpc_handlers
from ..rpc.metrics import Metrics
from ..rpc.ports import Address, bind, check_port
from ..rpc.service import Service
from ..rpc.stream_transport import Streams
from ..settings import Settings
from .devices import arithmetic_of, choose_device, load_kernels

if TYPE_CHECKING:
    from ..shard.handlers import Shard

log = logging.getLogger(__name__)

_OWN_PORT = ("grpc.so_reuseport", 0)  # Otherwise a second server silently shares the port.
_PINGS = ("grpc.http2.min_ping_interval_without_data_ms", 5000)
_OPTIONS = [*GRPC_OPTIONS.items(), _OWN_PORT, _PINGS]
_HEALTH_OPTIONS = [_OWN_PORT, ("grpc.max_receive_message_length", 1024)]
_SCRAPE_SECONDS = 30.0
_MAX_OPEN_CALLS = 8192  # Those that wait for other ranks included.
_UPKEEP_SECONDS = 0.2
_GRACE_SECONDS = 5.0
_Health = health_pb2.HealthCheckResponse


@dataclass(frozen=True)
class Endpoints:
    listen: Address
    metrics: Address | None = None
    health: Address | None = None  # Health checks alone, for probes that cannot use TLS.
    # A socket to a parent process: it is sent the port once the shard serves, and when the
    # parent closes it or dies, the server stops.
    parent_fd: int | None = None
    stream_port: int | None = 0  # Of the fast path: 0 for any that is free, None for no fast path.


def _version() -> str:
    try:
        return metadata.version("rowbank")
    except metadata.PackageNotFoundError:  # It runs from a checkout.
        return "unknown"


class Server:
    def __init__(
        self,
        settings: Settings,
        endpoints: Endpoints,
        access: Access,
        device: str,
        kernels: str,
        pair: tuple[Peer, Arbiter] | None = None,
    ) -> None:
        self._settings, self._endpoints = settings, endpoints
        self._credentials = access.credentials()
        for address in filter(None, (endpoints.listen, endpoints.metrics, endpoints.health)):
            check_port(*address)
        self.directory = DataDirectory(settings.data_dir)
        self._device, self._kernels = choose_device(device, kernels)
        info = pb.ShardInfo(
            ticket=access.ticket,
            version=_version(),
            identity=self.directory.identity,
            host=settings.host,
            device=self._device,
            hot_bytes=settings.hot_bytes,
            warm_bytes=settings.warm_bytes,
            durability=settings.durability.value,
        )
        self._metrics = Metrics()
        self._service = Service(info, access, self._metrics, self.directory.progress, self.fail)
        self.locked, self._member = self._service.locked, None
        self.traits = PairStatus(pair=settings.pair, ticket=access.ticket)
        if pair:
            self.traits.release = f"rowbank {info.version} with {self._kernels} kernels"
            self.traits.arithmetic = arithmetic_of(self._device, settings.work_bytes)
            self._member = self._service.member = Member(*pair, self)
            self._metrics.pair = settings.pair, self._member.figures
        elif self.directory.pair_file.exists():
            raise InvalidInput(
                f"{settings.data_dir} belongs to a pair, and may be out of date. Start it with"
                f" --pair or, if it was the last primary, remove {self.directory.pair_file}"
            )
        self._stop = asyncio.Event()
        self._failure: str | None = None

    async def run(self) -> None:
        loop = self._loop = asyncio.get_running_loop()
        service = self._service
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop.set)
        parent = self._endpoints.parent_fd
        if parent is not None:
            loop.add_reader(parent, self._orphaned, parent)
        checks = health.aio.HealthServicer()
        await self._report(checks, _Health.NOT_SERVING)
        servers, port = self._listen(checks)
        for server in servers:
            await server.start()
        host = self._endpoints.listen[0]
        log.info("listening on %s:%d, and opening %s", host, port, self._settings.data_dir)
        try:
            if self._member:
                self._member.start()
            else:
                await service.run(self.open)
            await self._keep_up(checks, port)
            if self._member and not self._failure:
                await asyncio.to_thread(self._member.leave)
        finally:
            await checks.enter_graceful_shutdown()
            for server in servers:
                await server.stop(_GRACE_SECONDS)
            await asyncio.to_thread(service.commits.let_pass)
            shard, service.shard = service.shard, None
        if self._failure:
            raise StorageError(self._failure)
        if shard:
            await service.run(shard.close)
        log.info("stopped")

    def fail(self, message: str) -> None:
        self._failure = self._failure or message
        self._loop.call_soon_threadsafe(self._stop.set)

    @staticmethod
    async def _report(checks: health.aio.HealthServicer, status: int) -> None:
        for name in ("", SERVICE):
            await checks.set(name, status)

    def _listen(self, checks: health.aio.HealthServicer) -> tuple[list[grpc.aio.Server], int]:
        """The gRPC servers, yet to be started, and the port of the shard's own."""
        endpoints = self._endpoints
        servers = [grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=_MAX_OPEN_CALLS)]
        names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, servers[0])
        port = bind(servers[0], endpoints.listen, self._credentials)
        servers[0].add_generic_rpc_handlers(grpc_handlers(self._service, port))
        if endpoints.health:
            servers.append(grpc.aio.server(options=_HEALTH_OPTIONS))
            log.info("health on %s:%d", endpoints.health[0], bind(servers[1], endpoints.health))
        for server in servers:
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        if endpoints.metrics:
            metrics_port = self._metrics.serve(*endpoints.metrics, self._read_stats)
            log.info("metrics on %s:%d", endpoints.metrics[0], metrics_port)
        if endpoints.stream_port is not None and not self._credentials:  # Streams have no TLS.
            offer = Streams(self._service, endpoints.listen[0], endpoints.stream_port).offer
            self._service.info.streams.CopyFrom(offer)
            self.traits.streams.CopyFrom(offer)
            log.info("streams on %s:%d", endpoints.listen[0], offer.port)
        return servers, port

    def open(self) -> "Shard":
        started, settings = time.monotonic(), self._settings
        # Importing compiles the kernels, which the first start on a machine waits for.
        from ..shard.handlers import Shard

        try:
            kernels = load_kernels(self._device, self._kernels, settings.threads)
            shard = Shard(self.directory, settings, kernels)
        except MemoryError:
            work = " and --work-memory" * bool(settings.work_bytes)
            raise InvalidInput(
                f"there is no room for --hot-memory {format_size(settings.hot_bytes)}{work} on"
                f" {self._device} and --warm-memory {format_size(settings.warm_bytes)}"
            ) from None
        except OSError as error:
            raise StorageError(f"cannot recover from {settings.data_dir}: {error}") from None
        log.info(
            "shard %s opened %s in %.1f s: %s kernels, %s hot on %s, durability %s",
            self.directory.identity,
            settings.data_dir,
            time.monotonic() - started,
            self._kernels,
            format_size(settings.hot_bytes),
            self._device,
            settings.durability.value,
        )
        self.directory.progress.total, self._service.info.identity = 0, self.directory.identity
        gc.freeze()  # Or every full collection would go through all of Numba's objects.
        self._service.shard = shard
        return shard

    async def _keep_up(self, checks: health.aio.HealthServicer, port: int) -> None:
        """Report its health, and run the shard's periodic upkeep, until it is told to stop."""
        was_ready, parent = False, self._endpoints.parent_fd
        while not self._stop.is_set():
            if was_ready != (was_ready := not self._member or self._member.is_ready):
                await self._report(checks, _Health.SERVING if was_ready else _Health.NOT_SERVING)
                if was_ready:
                    log.info("serving on %s:%d", self._endpoints.listen[0], port)
                if was_ready and parent is not None:
                    with contextlib.suppress(OSError):
                        os.write(parent, b"%d\n" % port)
                    parent = None
            started, more = time.monotonic(), False
            with contextlib.suppress(Error):  # A failure that must stop the shard has set `_stop`.
                shard = self._service.shard
                more = bool(shard and await self._service.run(shard.do_periodic))
            # Background work takes at most half of the worker's time.
            rest = min(time.monotonic() - started, _UPKEEP_SECONDS) if more else _UPKEEP_SECONDS
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stop.wait(), rest)

    def _read_stats(self) -> pb.ShardStats | None:
        """Fetch the shard's figures from the worker. The metrics endpoint's threads call this."""
        shard = self._service.shard
        if shard is None:
            return None
        try:
            stats = asyncio.run_coroutine_threadsafe(self._service.run(shard.stats), self._loop)
            return stats.result(_SCRAPE_SECONDS)
        except (WorkerTimeout, Error):
            return None

    def _orphaned(self, parent: int) -> None:
        asyncio.get_running_loop().remove_reader(parent)
        self._stop.set()
