"""`rb.connect`, and the cluster that it returns."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from rowbank_proto.errors import Error, InvalidInput
from rowbank_proto.specs import check_name

from ..checkpoint.background import PendingSave
from ..checkpoint.export import export
from ..checkpoint.load import load
from ..checkpoint.resume import resume
from ..checkpoint.save import save
from ..exchange.handle import TableHandle
from ..exchange.trainer import Trainer
from ..interchange.importing import import_table
from ..interchange.parquet_folders import need_pyarrow
from ..job.job import Job
from ..moving import parse_rate, reshard
from ..moving.mirror import Mirror
from ..net.connection import Connection
from ..net.options import Options, make_options, parse_addresses
from ..net.tls import TLS
from ..tables.catalog import Catalog
from ..tables.rollbacks import accept_loss
from ..utils.checks import check_cluster, names_in, one_of
from ..utils.torch_private import COMPILED_CHILD
from .stats import collect_stats


def connect(
    addresses: str | Sequence[str] | None = None,
    namespace: str = "default",
    timeout: float = 120,
    mode: str = "sync",
    read_only: bool = False,
    token: str | None = None,
    tls: TLS | bool | None = None,
    *,
    wire_dtype: torch.dtype | None = None,
    rank_timeout: float | None = None,
    reduction: str = "mean",
    transport: str | None = None,
    fallback: str | Sequence[str] | None = None,
) -> "Cluster":
    """Connect to running shards; by default to those in $ROWBANK_SHARDS, with $ROWBANK_TOKEN.

    Every call is retried for `timeout` seconds. Under torch.distributed, connect on every rank:
    their gradients are combined by `reduction` ("mean" or "sum"), unless `mode` is "async", and a
    rank that is silent for `rank_timeout` seconds (by default `timeout`) counts as dead.
    `wire_dtype` may narrow rows and gradients in transit to torch.float16 or torch.bfloat16.
    `transport` carries the calls of a step: "shm", "tcp", "grpc", or by default
    $ROWBANK_TRANSPORT or "auto", which takes the first of those that can be had.
    A `read_only` connection reads from the shards at `fallback` while these are out of reach.
    """
    options = make_options(
        namespace,
        timeout,
        mode,
        read_only,
        token,
        tls,
        wire_dtype,
        rank_timeout,
        reduction,
        transport,
    )
    first, second = (
        parse_addresses(addresses),
        None if fallback is None else parse_addresses(fallback),
    )
    if second and (not options.read_only or set(first) & set(second)):
        raise InvalidInput("a fallback needs read_only=True, and must list other shards")
    return Cluster(first, options, fallback=second)


def _close(connection: Connection, stack: contextlib.ExitStack) -> None:
    if not connection.is_inherited():
        stack.close()


class Cluster:
    """A connection to a namespace on some shards. A context manager.

    One thread trains; others may read beside it.
    """

    def __init__(
        self,
        addresses: list[str],
        options: Options,
        on_close: Callable[[], None] | None = None,
        fallback: list[str] | None = None,
    ) -> None:
        with contextlib.ExitStack() as stack:
            if on_close:
                stack.callback(on_close)
            connection = Connection(addresses, options, fallback)
            stack.callback(connection.close)
            connection.greet()
            job = Job(connection)
            stack.callback(job.close)
            self._trainer = Trainer(Catalog(job))
            stack.callback(self._trainer.hints.close)
            self._connection, self._job, self._catalog = connection, job, self._trainer.catalog
            # Modules and table handles hold the trainer, and keep the connection open through it.
            self._close = weakref.finalize(self._trainer, _close, connection, stack.pop_all())

    @property
    def addresses(self) -> list[str]:
        """Those of the cluster's shards, which a reshard changes."""
        return [link.address for link in self._connection.links]

    @property
    def namespace(self) -> str:
        return self._connection.options.namespace

    def tables(self) -> list[str]:
        """The names of this namespace's tables, sorted."""
        self._job.drain()
        return sorted(self._catalog.survey().published)

    def namespaces(self) -> list[str]:
        """The namespaces that have a table, sorted."""
        listings = self._catalog.survey().listings
        return sorted({name for listing in listings for name in listing.namespaces})

    def table(self, name: str) -> TableHandle:
        check_name(name, "table name")
        self._job.drain()
        return TableHandle(self._trainer, self._catalog.bind(self._catalog.find([name])[0]))

    def stats(self) -> dict[str, Any]:
        """The figures of `rowbank status --json`. A shard that is down is reported, not awaited."""
        self._job.drain()
        return collect_stats(self._connection)

    def drop_table(self, name: str, missing_ok: bool = False) -> None:
        check_name(name, "table name")
        self._catalog.drop(name, missing_ok)

    def drop_namespace(self, name: str) -> None:
        """Drop all of a namespace's tables, and fence any other job that writes to it."""
        check_name(name, "namespace")
        self._catalog.drop_namespace(name)

    def save(
        self,
        path: str | os.PathLike[str],
        base: str | os.PathLike[str] | None = None,
        extra: Any = None,
        *,
        wait: bool = True,
    ) -> PendingSave | None:
        """Write this namespace's tables, all from one step, and `extra` to a folder, atomically.

        With `base`, an earlier checkpoint, only what changed since then is written. `extra` may
        hold plain tensors and values. The folder may be an fsspec URL. In a job every rank calls
        this. Without `wait` it returns once the step is fixed, with a handle to wait on.
        """
        return save(self._catalog, path, base, extra, wait)

    def load(
        self,
        path: str | os.PathLike[str],
        tables: Sequence[str] | None = None,
        weights_only: bool = False,
        *,
        extra: bool = True,
        dtype: str | torch.dtype | None = None,
    ) -> Any:
        """Replace tables by a checkpoint's, or by its named `tables`, and return its `extra`.

        Nothing changes unless every file is whole. `weights_only` starts the optimizers from zero
        state. With `extra=False` the checkpoint's `extra` is not read, and the result is None. In a
        job every rank calls this, and must be able to read the folder.

        An export loads as frozen tables. Rows are converted to `dtype`, or to an open module's.
        """
        return load(self._catalog, path, tables, weights_only, extra, dtype)

    def resume(self, path: str | os.PathLike[str]) -> Any:
        """Take the tables to the checkpoint at `path` and return its `extra`, or else start over.

        Without a checkpoint they get the rows that `rb.offload` was given, and the result is None.
        In a job every rank calls this.
        """
        return resume(self._catalog, path)

    def accept_loss(self, tables: Sequence[str] | None = None) -> None:
        """Go on with the rows as they are after a rollback, in these tables or in all.

        They can then be trained again, and may replace checkpoints and mirrors that are newer.
        """
        accept_loss(self._catalog, None if tables is None else names_in(tables, "tables"))

    def export(
        self,
        path: str | os.PathLike[str],
        tables: Sequence[str] | None = None,
        dtype: str | torch.dtype | None = None,
        base: str | os.PathLike[str] | None = None,
        *,
        format: str = "rowbank",
    ) -> None:
        """Write ids and weights for serving, as "fp32", "fp16", "bf16", "int8" or "int4".

        With `base`, an earlier export, only what changed is written, by default in the base's type.
        `format="parquet"` writes a folder for each table, with the columns `id` and `vector`, whole
        and as floats. In a job every rank calls this.
        """
        one_of(format, "format", "rowbank", "parquet")
        if format == "rowbank":
            return export(self._catalog, path, tables, dtype, base)
        need_pyarrow()
        from ..interchange.parquet_export import export_parquet

        export_parquet(self._catalog, path, tables, dtype, base)

    def import_table(
        self,
        name: str,
        source: str | os.PathLike[str],
        key: str | None = None,
        dtype: str | torch.dtype | None = None,
        *,
        id_column: str | None = None,
        vector_column: str | None = None,
        **settings: Any,
    ) -> TableHandle:
        """Make a new table from a .npy, safetensors or Parquet file or folder, all or nothing.

        `key` names a safetensors tensor, or is a glob for its pieces. Parquet gives open ids, and
        its columns need naming only if their types leave a choice. Rows are converted to `dtype`.
        `settings` are those of `rb.Table`. In a job every rank calls this, and rank 0 reads.
        """
        import_table(self._catalog, name, source, key, dtype, id_column, vector_column, **settings)
        return self.table(name)

    def mirror(
        self, target: "Cluster", with_state: bool = False, dtype: str | torch.dtype | None = None
    ) -> None:
        """Bring the target's namespace up to this one's present step, sending only what it lacks.

        It gets frozen weights, or `with_state` all that a trainer needs to carry on. `dtype`
        narrows FP32 rows to "fp16" or "bf16". In a job, call this on one rank.
        """
        check_cluster(target)
        options = target._connection.options
        mirror = Mirror(self._catalog, target.addresses, options, with_state, dtype)
        with contextlib.closing(mirror):
            mirror.run_round()

    def reshard(self, addresses: str | Sequence[str], *, rate: str | int | None = None) -> None:
        """Move every namespace onto these shards, while trainers and readers carry on.

        `rate` limits the bytes a second that are copied. In a job, call this on one rank. If it is
        interrupted, calling it again finishes it.
        """
        self._connection.check_writable("reshard")
        self._job.drain()
        reshard(self._connection, parse_addresses(addresses or []), parse_rate(rate))

    def skip_step(self) -> None:
        """Take part in the other ranks' step, having used no rowbank module in it."""
        self._trainer.skip()

    @contextlib.contextmanager
    def join(self, model: Any = None, **options: Any) -> Iterator[None]:
        """Let ranks run out of batches at different times. All of them leave the block together.

        Enters the `join` of a DistributedDataParallel `model`, with `options`.
        """
        model = getattr(model, COMPILED_CHILD, model)
        is_ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel)
        with model.join(**options) if is_ddp else contextlib.nullcontext():
            yield
            # Before DDP's exit, which waits for ranks that would be waiting for this one's step.
            self._job.leave()
        self._job.barrier()

    def close(self) -> None:
        """Waits for deferred updates and saves. Stops the shards of a local cluster."""
        self._close()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<rowbank cluster {','.join(self.addresses)}, namespace {self.namespace!r}>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise Error("a cluster cannot be copied or pickled; pass cluster.addresses to rb.connect")
