"""To and from the checkpoints that TorchRec writes with torch.distributed.checkpoint."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .checkpoint.files import as_folder
from .interchange.torchrec_loading import load_torchrec
from .interchange.torchrec_model import KeyedModel, key_path
from .interchange.torchrec_saving import TorchRecSaving
from .utils.checks import one_of

__all__ = ["load_checkpoint", "save_checkpoint"]


def load_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    model_key: str | None = None,
    weights_only: bool = False,
) -> None:
    """Load what `DistributedModelParallel` saved, under any plan, into an offloaded model.

    The tables get their rows and optimizer state, the model its dense weights, and `optimizer` its
    state. Nothing changes unless all of that can be read. `weights_only` reads no optimizer state,
    and starts the tables' from zero. `model_key` says where the model's state dict is nested, if
    the checkpoint has several that fit. In a job every rank calls this, and must see the folder.
    """
    one_of(weights_only, "weights_only", True, False)
    load_torchrec(KeyedModel(model, optimizer), as_folder(path), model_key, weights_only)


def save_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    model_key: str = "model",
    optimizer_key: str = "optimizer",
    column_shards: Mapping[str, int] | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write an offloaded model, with its tables' and `optimizer`'s state, for TorchRec to load.

    The two state dicts are nested under their keys, or not at all under "", beside the entries of
    `extra`. `column_shards` has the number of column shards of each table that TorchRec's plan
    will divide so, since it keeps a statistic for each. In a job every rank calls this.
    """
    paths = key_path(model_key, "model_key"), key_path(optimizer_key, "optimizer_key")
    TorchRecSaving(KeyedModel(model, optimizer), *paths, column_shards).save(as_folder(path), extra)
