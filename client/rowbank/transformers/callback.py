"""A callback with which `Trainer` keeps tables in rowbank's checkpoints, inside its own.

A callback's events come after rotation, and never say which checkpoint is being loaded. So the
first callback wraps some methods of `Trainer`, which change nothing for a trainer without one.
"""

import contextlib
import functools
import json
import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
import transformers.trainer

from rowbank_proto.errors import CheckpointError, InvalidInput

from ..checkpoint.files import sync
from ..checkpoint.manifest import NAME, read_manifest
from ..checkpoint.save import Saving
from ..cluster.connecting import Cluster
from ..offloading.trainers import SavesTables
from ..utils.checks import check_cluster
from ..utils.torch_private import unwrapped
from .adapters import saved_weights
from .hiding import remote_weights, replaced, without_tables
from .saving import save_pretrained

log = logging.getLogger("rowbank")

# In a checkpoint's folder. The note is written first, and the tables' manifest last of all.
_NOTE, _TABLES = "rowbank.json", "tables"
_Method = Callable[..., Any]


class CheckpointTables(transformers.TrainerCallback, SavesTables):
    """Saves the model's tables and their optimizer state in `tables/` of each checkpoint.

    They are loaded when the trainer resumes or goes back to its best model, and deleted with the
    checkpoint. Every rank must see `output_dir`.
    """

    def __init__(self, cluster: Cluster) -> None:
        check_cluster(cluster)
        self._cluster, self._is_saving = cluster, False
        _install()

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        tables = [weight._table for weight in remote_weights(others["model"]).values()]
        if not tables:
            raise InvalidInput(
                "the model has no table on the shards; make it with"
                " rowbank.transformers.from_pretrained or rb.offload, or leave out CheckpointTables"
            )
        if strangers := [t.name for t in tables if t.trainer is not self._cluster._trainer]:
            raise InvalidInput(
                f"table {strangers[0]!r} was offloaded on another connection; give"
                " CheckpointTables that cluster"
            )
        is_guarded = any(table.unwanted_rows > 0 for table in tables)
        # Only rank 0 has compared the rows.
        if not state.global_step and self._cluster._job.barrier("guarded" * is_guarded):
            self._cluster.resume(Path(args.output_dir, "checkpoint-0", _TABLES))

    def _train(
        self,
        trainer: Any,
        own: _Method,
        resume_from_checkpoint: Any = None,
        *args: Any,
        **more: Any,
    ) -> Any:
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise InvalidInput(
                "CheckpointTables does not work with Trainer's FSDP or DeepSpeed; use DDP, or a"
                " loop of your own with cluster.save"
            )
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _last_whole(Path(trainer.args.output_dir))
        return own(resume_from_checkpoint, *args, **more)

    def _save_checkpoint(self, trainer: Any, own: _Method, model: Any, trial: Any) -> None:
        folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        names = sorted({weight._table.readable().name for weight in _saved(trainer)})
        self._cluster._job.on_rank_zero(lambda: _begin(folder, names))
        rotate, rotations = transformers.trainer.rotate_checkpoints, []

        def postpone(*args: Any, **options: Any) -> None:
            rotations.append(functools.partial(rotate, *args, **options))

        with contextlib.ExitStack() as stack:
            stack.enter_context(without_tables(trainer.model, trainer.optimizer))
            stack.enter_context(replaced(transformers.trainer, "rotate_checkpoints", postpone))
            stack.enter_context(replaced(self, "_is_saving", True))
            if isinstance(inner := unwrapped(trainer.model), transformers.PreTrainedModel):
                # Trainer reads these files by the model's own keys.
                save = functools.partial(inner.save_pretrained, save_original_format=False)
                stack.enter_context(replaced(inner, "save_pretrained", save))
            own(model, trial)
        self._cluster._job.on_rank_zero(lambda: _sync_files(folder))
        if names:
            Saving(self._cluster._catalog, folder.resolve() / _TABLES, None).start(
                names, None, True
            )
        else:  # Adapters beside frozen tables make an ordinary checkpoint.
            self._cluster._job.on_rank_zero((folder / _NOTE).unlink)
        for rotation in rotations:
            rotation()

    def _load_from_checkpoint(
        self, trainer: Any, own: _Method, resume_from_checkpoint: Any, model: Any = None
    ) -> None:
        load = functools.partial(own, resume_from_checkpoint, model)
        self._load(trainer, Path(resume_from_checkpoint), load)

    def _load_best_model(self, trainer: Any, own: _Method) -> None:
        self._load(trainer, Path(trainer.state.best_model_checkpoint), own)

    def _load(self, trainer: Any, folder: Path, load_dense: Callable[[], None]) -> None:
        if not (folder / _NOTE).exists():  # It was saved without this callback, with its own rows.
            return load_dense()
        if not _is_whole(folder):
            raise CheckpointError(
                f"{folder} has no whole {_TABLES}/: its save was interrupted, or they were removed."
                " Resume from another, or pass resume_from_checkpoint=True for the last whole one"
            )
        weights, names = remote_weights(trainer.model), set(read_manifest(folder / _TABLES).tables)
        tables = {weight._table for weight in weights.values()}
        if local := names - {table.name for table in tables}:
            raise CheckpointError(
                f"{folder} has table {min(local)!r}, and this model does not; offload the model as"
                " it was when it was saved"
            )
        if lacking := {weight._table.name for weight in _saved(trainer)} - names:
            raise CheckpointError(
                f"{folder} lacks table {min(lacking)!r}, which was local or frozen when it was"
                " saved; offload the model as it was then"
            )
        is_bare = not (folder / transformers.trainer.OPTIMIZER_NAME).exists()
        self._cluster.load(folder / _TABLES, weights_only=is_bare, extra=False)
        for table in tables:
            if table.name in names:  # The state that was loaded is no earlier optimizer's.
                table.shared_state = None
        warn = trainer._issue_warnings_after_load

        def warn_of_others(result: Any) -> None:
            warn(result._replace(missing_keys=[k for k in result.missing_keys if k not in weights]))

        with (
            without_tables(trainer.model),
            replaced(trainer, "_issue_warnings_after_load", warn_of_others),
        ):
            load_dense()

    def _save_model(
        self, trainer: Any, own: _Method, output_dir: Any = None, *args: Any, **options: Any
    ) -> None:
        """`Trainer` adds the tokenizer and its arguments to what `save_pretrained` writes."""
        model, save = unwrapped(trainer.model), functools.partial(own, output_dir, *args, **options)
        folder = trainer.args.output_dir if output_dir is None else output_dir
        if self._is_saving:
            save()
        elif hasattr(model, "save_pretrained"):
            save_pretrained(model, folder)
            with replaced(model, "save_pretrained", lambda *_, **__: None):
                save()
        else:
            with without_tables(model):
                save()
            save_pretrained(model, folder)


def _saved(trainer: Any) -> list[Any]:
    return list(saved_weights(trainer.model).values())


def _begin(folder: Path, names: list[str]) -> None:
    """An earlier run's tables must not count as those of the files that are about to be written."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _NOTE).write_text(json.dumps({"tables": names}) + "\n")
    if (folder / _TABLES).exists():
        (folder / _TABLES / NAME).unlink(missing_ok=True)
        shutil.rmtree(folder / _TABLES)


def _sync_files(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def _is_whole(folder: Path) -> bool:
    has_tables = (folder / _TABLES / NAME).exists() or not (folder / _NOTE).exists()
    return has_tables and (folder / transformers.trainer.TRAINER_STATE_NAME).exists()


def _last_whole(output: Path) -> str | None:
    found = [own for own in output.glob("*") if re.fullmatch(r"checkpoint-\d+", own.name)]
    for folder in sorted(found, key=lambda own: -int(own.name.rpartition("-")[2])):
        if _is_whole(folder):
            return str(folder)
        log.warning("passing over %s, whose save was interrupted", folder)
    return None


def _wrap(name: str, ours: _Method) -> None:
    own = getattr(transformers.Trainer, name)

    @functools.wraps(own)
    def method(trainer: Any, *args: Any, **options: Any) -> Any:
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, CheckpointTables):
                return ours(callback, trainer, functools.partial(own, trainer), *args, **options)
        return own(trainer, *args, **options)

    setattr(transformers.Trainer, name, method)


@functools.cache
def _install() -> None:
    _wrap("train", CheckpointTables._train)
    _wrap("save_model", CheckpointTables._save_model)
    _wrap("_save_checkpoint", CheckpointTables._save_checkpoint)
    _wrap("_load_from_checkpoint", CheckpointTables._load_from_checkpoint)
    _wrap("_load_best_model", CheckpointTables._load_best_model)
