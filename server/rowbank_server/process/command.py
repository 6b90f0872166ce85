"""The flags of `rowbank-server`, and the server that they start."""

import logging
import os
import socket
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from rowbank_proto import tokens
from rowbank_proto.cores import default_threads
from rowbank_proto.errors import Error, InvalidInput
from rowbank_proto.network import split_address, tune_allocator
from rowbank_proto.sizes import parse_size
from rowbank_proto.specs import check_name

from .. import DEFAULT_LISTEN
from ..settings import Durability, Settings
from ..tiers import open_files
from .log_format import configure_logs

log = logging.getLogger(__name__)
app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"auto_envvar_prefix": "ROWBANK"},
)


class KernelChoice(str, Enum):
    AUTO = "auto"
    NUMBA = "numba"
    TRITON = "triton"


class LogFormat(str, Enum):
    PLAIN = "plain"
    JSON = "json"


class LogLevel(str, Enum):
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def _size(text: str, flag: str, least: int) -> int:
    try:
        size = parse_size(text)
    except InvalidInput as error:
        raise InvalidInput(f"{flag}: {error}") from None
    if not least <= size < 2**60:
        raise InvalidInput(f"{flag} cannot be {text}; it must be from {least} B to 1 EiB")
    return size


def _stream_port(text: str) -> int | None:
    if text in ("auto", "off"):
        return 0 if text == "auto" else None
    if not text.isdecimal() or int(text) > 65535:
        raise InvalidInput(f"--stream-port must be a port, auto or off, not {text!r}")
    return int(text)


def _token(value: str | None, file: Path | None, flag: str) -> str | None:
    variable = f"ROWBANK_{flag.upper().replace('-', '_')}"
    names = (f"--{flag} ({variable})", f"--{flag}-file ({variable}_FILE)")
    return tokens.read_token(value, file, names)


def _option(text: str, metavar: str | None = None) -> object:
    return typer.Option(help=text, metavar=metavar)


@app.command()
def serve(
    listen: Annotated[str, _option("Where to serve.", "HOST:PORT")] = DEFAULT_LISTEN,
    stream_port: Annotated[
        str, _option("Of the fast path, on the same host: a number, auto or off.", "PORT")
    ] = "auto",
    data_dir: Annotated[Path, _option("This shard's own directory.")] = Path("rowbank-data"),
    hot_memory: Annotated[str, _option("For rows on the device.", "SIZE")] = "1GiB",
    warm_memory: Annotated[str, _option("For a tier in host memory below it.", "SIZE")] = "0",
    work_memory: Annotated[str, _option("Of a GPU, for batches in flight.", "SIZE")] = "auto",
    device: Annotated[str, _option("auto, cpu, cuda or cuda:N.")] = "auto",
    kernels: Annotated[KernelChoice, _option("triton on a CPU is for tests.")] = KernelChoice.AUTO,
    threads: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="To share a call; by default the cores, up to 8."),
    ] = None,
    durability: Annotated[Durability, _option("What a crash may lose.")] = Durability.LOG,
    log_size: Annotated[str, _option("Changes between recovery points.", "SIZE")] = "auto",
    host_label: Annotated[str, _option("Groups shards by machine; the host name if empty.")] = "",
    metrics: Annotated[str | None, _option("Serve Prometheus metrics.", "HOST:PORT")] = None,
    health: Annotated[
        str | None, _option("Also serve health checks here, never with TLS.", "HOST:PORT")
    ] = None,
    token: Annotated[str | None, _option("Read-write token; prefer the file or variable.")] = None,
    token_file: Annotated[Path | None, _option("Holds the read-write token.")] = None,
    read_token: Annotated[str | None, _option("Read-only token.")] = None,
    read_token_file: Annotated[Path | None, _option("Holds the read-only token.")] = None,
    tls_cert: Annotated[Path | None, _option("The server's certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, _option("Its private key.")] = None,
    tls_client_ca: Annotated[Path | None, _option("Require certificates that it signed.")] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Admit anyone, with no token.")
    ] = False,
    pair: Annotated[str | None, _option("Be one of the two servers of this pair.", "NAME")] = None,
    peer: Annotated[str | None, _option("The pair's other server.", "HOST:PORT")] = None,
    arbiter: Annotated[str | None, _option("Decides its roles.", "etcd://HOST:PORT[,...]")] = None,
    arbiter_ca: Annotated[Path | None, _option("Reach etcd by TLS, and trust this.")] = None,
    arbiter_cert: Annotated[Path | None, _option("A client certificate for etcd.")] = None,
    arbiter_key: Annotated[Path | None, _option("Its private key.")] = None,
    arbiter_user: Annotated[str | None, _option("A user of etcd.")] = None,
    arbiter_password_file: Annotated[Path | None, _option("Holds that user's password.")] = None,
    tls_ca: Annotated[Path | None, _option("Signed the peer's certificate.")] = None,
    tls_server_name: Annotated[str | None, _option("The name in that, if not the peer's.")] = None,
    log_format: Annotated[LogFormat, _option("Of the lines on standard error.")] = LogFormat.PLAIN,
    log_level: Annotated[LogLevel, _option("The least that is logged.")] = LogLevel.INFO,
    parent_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run one rowbank shard."""
    os.umask(0o077)
    tune_allocator()
    open_files.raise_limit()
    configure_logs(log_format == LogFormat.JSON, log_level.value)
    # gRPC reads this when it is imported. Its own lines would break a JSON log.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    import uvloop

    from ..pair.arbiter import Arbiter
    from ..pair.peer import Peer
    from ..rpc.access import Access
    from .server import Endpoints, Server

    try:
        settings = Settings(
            data_dir,
            _size(hot_memory, "--hot-memory", 1),
            _size(warm_memory, "--warm-memory", 0),
            durability,
            None if log_size == "auto" else _size(log_size, "--log-size", 1),
            host_label or socket.gethostname(),
            threads or default_threads(),
            None if work_memory == "auto" else _size(work_memory, "--work-memory", 1 << 20),
            pair or "",
        )
        endpoints = Endpoints(
            split_address(listen, "--listen"),
            split_address(metrics, "--metrics") if metrics else None,
            split_address(health, "--health") if health else None,
            parent_fd,
            _stream_port(stream_port),
        )
        rules = Access(
            _token(token, token_file, "token"),
            _token(read_token, read_token_file, "read-token"),
            tls_cert,
            tls_key,
            tls_client_ca,
            insecure,
        )
        rules.check_exposure(endpoints.listen[0])
        pairing = None
        if pair and peer and arbiter:
            check_name(pair, "--pair")
            if durability == Durability.SNAPSHOT:
                raise InvalidInput("a standby follows the log, so --durability cannot be snapshot")
            if rules.read_token and not rules.token:
                raise InvalidInput("the servers of a pair need the read-write token too")
            names = ("", "--arbiter-password-file")
            password = tokens.read_token(None, arbiter_password_file, names)
            etcd = (arbiter_ca, arbiter_cert, arbiter_key), (arbiter_user, password)
            tls = (tls_ca or tls_client_ca, tls_cert, tls_key), tls_server_name
            other = Peer(peer, None if rules.ticket else rules.token, *tls)
            pairing = other, Arbiter(pair, arbiter, *etcd)
        elif pair or peer or arbiter:
            raise InvalidInput("a pair needs all of --pair, --peer and --arbiter")
        uvloop.run(Server(settings, endpoints, rules, device, kernels.value, pairing).run())
    except Error as error:
        log.error("%s", error)
        raise typer.Exit(1) from None
    except Exception:  # Python's own report would break a JSON log.
        log.exception("the server failed")
        raise typer.Exit(1) from None
