"""Loads one large table from a checkpoint and saves it again, and prints how the process grew."""

import json
import re
import sys
import time
from pathlib import Path

import torch
from torch import nn

import rowbank as rb
from rowbank.torchrec import load_checkpoint, save_checkpoint

ROWS, DIM = 4 << 20, 128


def resident(field):
    """In MiB. This counts the pages of mapped files too."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


if __name__ == "__main__":
    folder, figures = Path(sys.argv[1]), {}
    with rb.connect() as cluster:
        bags = nn.ModuleDict({"users": nn.EmbeddingBag(ROWS, DIM, device=torch.device("meta"))})
        model = nn.ModuleDict({"embedding_bags": bags})
        rb.offload(model, cluster, optimizer=rb.optim.RowWiseAdagrad())
        before = resident("VmRSS")
        for name, move in (("in", load_checkpoint), ("out", save_checkpoint)):
            Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
            start = time.monotonic()
            move(model, folder / name)
            seconds = round(time.monotonic() - start, 1)
            figures[name] = {"MiB": resident("VmHWM") - before, "seconds": seconds}
    print(json.dumps(figures))
