"""`rowbank mirror`."""

import contextlib
import dataclasses
import re
import time
from pathlib import Path
from typing import Annotated

import typer

from rowbank_proto.errors import (
    DataLost,
    InvalidInput,
    ShardUnavailable,
    SnapshotLost,
    StorageError,
)
from rowbank_proto.specs import check_name
from rowbank_proto.tokens import read_token

from ..cluster.connecting import connect
from ..moving.mirror import Mirror, NothingToMirror
from ..net.options import parse_addresses
from .arguments import Namespace, Shards, Timeout

_UNITS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_LAG_SECONDS = 1.0  # Between rounds, the target is told this often how far the source has got.
_PASSING = (ShardUnavailable, DataLost, SnapshotLost, StorageError, NothingToMirror)


def mirror(
    to: Annotated[
        str | None, typer.Option(help="The target's shards. By default the source's own.")
    ] = None,
    shards: Shards = None,
    namespace: Namespace = "default",
    to_namespace: Annotated[
        str | None, typer.Option(help="The target's namespace. By default the same.")
    ] = None,
    every: Annotated[
        str | None, typer.Option(help="Repeat this often, as in 5s or 10m. By default, one round.")
    ] = None,
    with_state: Annotated[
        bool, typer.Option("--with-state", help="Also copy what a trainer needs to carry on.")
    ] = False,
    dtype: Annotated[str | None, typer.Option(help="Narrow FP32 rows to fp16 or bf16.")] = None,
    to_token_file: Annotated[
        Path | None, typer.Option(help="The target's token, if it is not the source's.")
    ] = None,
    timeout: Timeout = 120,
) -> None:
    """Keep a second cluster or namespace up to date. Training may go on."""
    period = None if every is None else _seconds(every)
    addresses = parse_addresses(shards if to is None else to)
    check_name(target := namespace if to_namespace is None else to_namespace, "namespace")
    token = read_token(None, to_token_file, ("", "--to-token-file"))
    with contextlib.suppress(KeyboardInterrupt if period else ()):  # type: ignore[arg-type]
        while True:
            try:
                with connect(shards, namespace, timeout, read_only=True) as source:
                    own = source._connection.options
                    options = dataclasses.replace(
                        own, namespace=target, read_only=False, token=token or own.token
                    )
                    job = Mirror(source._catalog, addresses, options, with_state, dtype)
                    with contextlib.closing(job):
                        return _repeat(job, period)
            except _PASSING as error:
                if period is None:
                    raise
                typer.echo(f"the mirror will try again: {error}", err=True)
                time.sleep(min(max(period, 0.5), 10))


def _repeat(job: Mirror, period: float | None) -> None:
    while True:
        started, before = time.monotonic(), job.rows
        job.run_round()
        if period is None or job.rows > before:
            seconds = time.monotonic() - started
            typer.echo(
                f"mirrored {job.rows - before:,} rows in {seconds:.2f} s, up to step {job.step:,}"
            )
        if period is None:
            return
        while (left := started + period - time.monotonic()) > 0:
            time.sleep(min(left, _LAG_SECONDS))
            if left > _LAG_SECONDS:
                job.report_lag()


def _seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise InvalidInput(f"--every must be a time such as 500ms, 5s, 10m or 1h, not {text!r}")
    return float(match[1]) * _UNITS[match[2]]
