"""The options of `rowbank demo`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer


class WireDtype(str, Enum):
    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"


def demo(
    data: Annotated[
        Path | None,
        typer.Option(
            help="A MovieLens folder or a Criteo file.", show_default="a generated click log"
        ),
    ] = None,
    shards: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESSES",
            help="Running servers, as HOST:PORT,HOST:PORT. "
            "The demo resets its tables in the namespace rowbank-demo, and touches no others.",
            show_default="start two on this machine",
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(help="Of the shards that the demo starts: cpu, cuda or cuda:N.")
    ] = "cpu",
    compare: Annotated[
        bool,
        typer.Option(
            "--compare", help="Also train the same model in plain torch, from the same rows."
        ),
    ] = False,
    wire_dtype: Annotated[
        WireDtype, typer.Option(help="The type in which embeddings and gradients travel.")
    ] = WireDtype.fp32,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training examples.")] = 2,
    seed: Annotated[
        int,
        typer.Option(min=0, max=2**32 - 1, help="Seeds initial values, order and generated data."),
    ] = 0,
    max_rows: Annotated[
        int, typer.Option(min=1, help="Read at most this many examples from --data.")
    ] = 1_100_000,
) -> None:
    """Train a click model whose embedding tables live on shard servers."""
    # Imported here so that --help and the other commands do not wait for them.
    import torch

    from rowbank.demo.run import load, run

    # The model is too small to gain from threads, and idle ones spin on cores the shards need.
    torch.set_num_threads(1)
    run(load(data, max_rows, seed), shards, device, compare, wire_dtype.value, epochs, seed)
