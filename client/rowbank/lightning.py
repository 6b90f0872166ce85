"""A Lightning callback that saves tables with `cluster.save`, and not in Lightning's own file."""

import hashlib
import importlib
import importlib.util
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from rowbank_proto.errors import CheckpointError, InvalidInput

from .checkpoint.files import as_folder
from .cluster.connecting import Cluster
from .parameters import is_remote

__all__ = ["SaveTables"]

_KEY = "rowbank"  # In Lightning's file: the tables' folder, and the keys that were left out.


def _callback_classes() -> list[type]:
    """Lightning has two package names, and each accepts only its own callbacks."""
    names = [
        name
        for name in ("lightning.pytorch", "pytorch_lightning")
        if importlib.util.find_spec(name.partition(".")[0])
    ]
    if not names:
        raise ImportError("rowbank.lightning needs Lightning; run pip install lightning")
    return [importlib.import_module(name).Callback for name in names]


class SaveTables(*_callback_classes()):  # type: ignore[misc]
    """Keeps the rows and their optimizer state out of the trainer's checkpoints.

    Each checkpoint gets a folder of tables inside `folder`, which every rank must see. The tables
    are loaded with that checkpoint, and deleted when the trainer deletes or overwrites it.
    """

    def __init__(self, cluster: Cluster, folder: str | os.PathLike[str]) -> None:
        if not isinstance(cluster, Cluster):
            raise InvalidInput(f"cluster must come from rb.connect, not {type(cluster).__name__}")
        if not isinstance(local := as_folder(folder, "folder"), Path):
            raise InvalidInput(f"folder must be on a mounted file system, and {local} is a URL")
        self._cluster, self._folder = cluster, local

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A callback's own hooks do not run for checkpoints of weights alone, run only after the
        # model was loaded, and never see a deletion. The strategy's methods have none of these
        # gaps, and every rank calls them.
        strategy = trainer.strategy
        earlier = getattr(strategy.save_checkpoint, "__self__", None)
        files = earlier if isinstance(earlier, _LightningFiles) else _LightningFiles(strategy)
        files.cluster, files.folder = self._cluster, self._folder


class _LightningFiles:
    """Takes the place of a strategy's methods that save, load and delete a checkpoint."""

    cluster: Cluster
    folder: Path

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._save, strategy.save_checkpoint = strategy.save_checkpoint, self.save
        self._load, strategy.load_checkpoint = strategy.load_checkpoint, self.load
        self._remove, strategy.remove_checkpoint = strategy.remove_checkpoint, self.remove

    def save(self, checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any) -> None:
        # The folder is new each time, so a crash leaves the earlier file with its own tables.
        name = self._strategy.broadcast(_prefix(filepath) + uuid.uuid4().hex[:12])
        self.cluster.save(self.folder / name)
        keys = [key for key, value in checkpoint["state_dict"].items() if is_remote(value)]
        for key in keys:
            del checkpoint["state_dict"][key]
        checkpoint[_KEY] = {"tables": name, "keys": keys}
        for saved in checkpoint.get("optimizer_states", []):
            saved["state"] = {
                index: state
                for index, state in saved["state"].items()
                if not any(map(is_remote, state.values()))
            }
        self._save(checkpoint, filepath, *args, **kwargs)
        self._delete_tables(filepath, keep=name)

    def load(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = self._load(checkpoint_path, *args, **kwargs)
        if _KEY not in checkpoint:  # It was saved without this callback, and holds its own rows.
            return checkpoint
        folder, keys = self.folder / checkpoint[_KEY]["tables"], checkpoint[_KEY]["keys"]
        if not folder.is_dir():
            raise CheckpointError(
                f"the tables of {checkpoint_path} are not in {folder}; give SaveTables the folder"
                " that they were saved in, which every rank must see"
            )
        model = self._strategy.lightning_module
        own = model.state_dict()
        if local := [key for key in keys if key in own and not is_remote(own[key])]:
            raise CheckpointError(
                f"{checkpoint_path} keeps {local[0]!r} in a table, and this model does not;"
                " offload it as it was when it was saved"
            )
        self.cluster.load(folder, extra=False)
        if "optimizer_states" not in checkpoint:  # It has weights alone, so a fit starts from none.
            for table in {value._table for value in model.parameters() if is_remote(value)}:
                if table.can_train:
                    table.handle.reset_optimizer()
        # Loading a table's own weight changes nothing, and satisfies a strict load.
        own = model.state_dict()
        checkpoint["state_dict"].update({key: own[key] for key in keys if key in own})
        return checkpoint

    def remove(self, filepath: Any) -> None:
        self._remove(filepath)
        self._delete_tables(filepath)

    def _delete_tables(self, filepath: Any, keep: str | None = None) -> None:
        if self._strategy.is_global_zero:
            for folder in self.folder.glob(f"{_prefix(filepath)}*"):
                if folder.name != keep:
                    shutil.rmtree(folder)


def _prefix(filepath: Any) -> str:
    """How the names of all the folders that were saved for one of Lightning's files begin."""
    path = Path(filepath)
    # The file itself may be a link to another checkpoint, whose tables are not its own.
    whole = path.parent.resolve() / path.name
    return f"tables-{hashlib.sha256(os.fsencode(whole)).hexdigest()[:16]}-"
