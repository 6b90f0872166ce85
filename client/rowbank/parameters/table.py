"""What stands behind a remote parameter: its stored table, and who steps it."""

import dataclasses
import logging
import time
from enum import Enum, auto
from typing import Any

import torch

from rowbank_proto.errors import Error, InvalidInput
from rowbank_proto.sizes import format_size
from rowbank_proto.v1 import shard_pb2 as pb

from ..exchange.handle import TableHandle
from ..exchange.trainer import Trainer
from ..init import Initialiser
from ..job.team import awaits_group
from ..tables.bound import BoundTable
from ..tables.config import init_spec
from ..tables.opening import Opening
from ..utils.torch_private import native, optimizer_marks
from .arrays import Ids, check_state_name, chunks, id_array, read_state, state_shapes, write_values

log = logging.getLogger("rowbank")

MAX_WHOLE_BYTES = 1 << 30  # The most of a table that is fetched at once.
REAL_SHAPE = (1, 1, 1)  # No matrix broadcasts to this, so code that bypasses rowbank fails loudly.
_MOST_VALUES = 2**60  # A tensor's size in bytes must fit in 63 bits.


class Stepper(Enum):
    TORCH_OPTIMIZER = auto()
    BACKWARD = auto()
    SPARSE_OPTIMIZER = auto()


class RemoteTable:
    """The link between a parameter, whose real storage is one element, and its rows."""

    def __init__(
        self,
        trainer: Trainer,
        bound: BoundTable,
        stepper: Stepper,
        rows: int = 0,
        frozen: bool = False,
    ) -> None:
        """`rows` is the parameter's length if the table has open ids."""
        self.trainer, self.name, self.dim = trainer, bound.name, bound.spec.dim
        self.parameter: Any = None
        self._stepper, self._rows, self.frozen = stepper, rows, frozen
        self.can_train = not (frozen or trainer.job.connection.options.read_only)
        self.is_sparse = False  # DDP and hooks expect a sparse gradient under `sparse=True`.
        self.compute_dtype: torch.dtype | None = None  # That of FSDP2's mixed precision.
        self.is_provisional = awaits_group()  # Rank 0 may yet replace the table that it found.
        self.refusal = ""  # Why it cannot be used any more.
        # Rows to be written before the model may use a stored table that it has not asked for.
        self.unwanted_rows = 0
        self.has_unwanted_state = False
        self.wanted: Opening | None = None  # What makes the rows that it did ask for, until then.
        self.may_be_trained = True  # Since this program made or loaded it.
        self.expected_step: int | None = None  # That of a dense state which has been restored.
        self.is_hidden = False  # A torch optimizer's own code is running, and must see no gradient.
        self.is_scaled = self.has_overflowed = False  # As a GradScaler has found its gradient.
        self.is_second_order = False  # Its gradient was made under create_graph=True.
        self.shared_state: Any = None  # What `following.py` remembers of an optimizer's state.
        self.marked_lr: float | None = None
        self._whole: tuple[Any, torch.Tensor] | None = None
        self._logged: set[str] = set()
        self._bind(bound)

    @property
    def shape(self) -> torch.Size:
        rows = max(self.bound.spec.num_embeddings, self._rows)
        return torch.Size([rows if rows * self.dim < _MOST_VALUES else 0, self.dim])

    @property
    def stepper(self) -> Stepper:
        """`apply_optimizer_in_backward` may mark a parameter at any time."""
        follows = self._stepper is Stepper.TORCH_OPTIMIZER
        return Stepper.BACKWARD if follows and optimizer_marks(self.parameter) else self._stepper

    @property
    def handle(self) -> TableHandle:
        return TableHandle(self.trainer, self.stored())

    def is_trainable(self) -> bool:
        with native():
            return self.can_train and self.parameter.requires_grad

    def stored(self) -> BoundTable:
        """The stored table, found again once the ranks have formed their job."""
        if self.refusal:
            raise InvalidInput(
                f"this parameter no longer stands for table {self.name!r}: {self.refusal}"
            )
        if self.is_provisional and not awaits_group():
            catalog, self.is_provisional = self.trainer.catalog, False
            self._bind(catalog.bind(catalog.find([self.name])[0]))
        return self.bound

    def readable(self) -> BoundTable:
        if self.unwanted_rows > 0:
            raise InvalidInput(
                f"table {self.name!r} is stored with other rows than rb.offload was given. To"
                " resume, call cluster.resume, or load a checkpoint or a state_dict. Otherwise pass"
                ' if_exists="attach" to use the stored rows, or if_exists="reset" to replace them'
            )
        self.wanted = None
        return self.stored()

    def check_step(self) -> None:
        """Refuse to train beside a dense model from another step."""
        if self.is_provisional and awaits_group():
            raise Error(
                "this is one of several ranks, by WORLD_SIZE, but it has no process group; call"
                " init_process_group before the first step, or unset WORLD_SIZE to train alone"
            )
        if self.expected_step is not None and (step := self.handle.step) != self.expected_step:
            raise InvalidInput(
                f"the dense state was saved with table {self.name!r} at step {self.expected_step},"
                f" and the table is at step {step}. Load its checkpoint with cluster.load, or pass"
                " allow_other_steps=True to rb.load_dense_state_dict"
            )
        self.expected_step, self._whole, self.may_be_trained = None, None, True
        self.stored().check(training=True)

    def note_load(self) -> None:
        """A checkpoint has replaced the rows, from which any gradient was computed."""
        self.unwanted_rows, self.wanted = 0, None
        self.has_unwanted_state = self.may_be_trained = False
        if self.shared_state:  # The state is now the checkpoint's, even if the generation stays.
            self.shared_state = dataclasses.replace(self.shared_state, generation=0)
        self.parameter.grad = None

    def zero_gradient(self) -> None:
        self.is_scaled = self.has_overflowed = self.is_second_order = False
        self.trainer.zero([self])

    def log_once(self, message: str, *args: Any) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning(f"table %r {message}", self.name, *args)

    def has_real_gradient(self) -> bool:
        with native():
            return torch.Tensor.grad.__get__(self.parameter) is not None  # type: ignore[attr-defined, union-attr]

    def leaf_gradient(self) -> torch.Tensor:
        """What autograd accumulates in the real parameter, so that torch sees it has a gradient."""
        with native():
            zero = self.parameter.new_zeros(REAL_SHAPE)
        return zero.to_sparse(1) if self.is_sparse else zero

    def check_whole(self, rows: int | None = None) -> None:
        """Refuse to bring the whole table, or that many of its rows, into this process."""
        stored = self.bound.spec.num_embeddings
        size = 4 * self.dim * (stored if rows is None else rows)
        if size > MAX_WHOLE_BYTES or (rows is None and not stored):
            why = f"would take {format_size(size)}, and the limit is {format_size(MAX_WHOLE_BYTES)}"
            raise InvalidInput(
                f"this uses all of table {self.name!r} at once, which"
                f" {why if size else 'has open ids'}. Use its rows by id; save it with cluster.save"
                " and rb.dense_state_dict, rowbank.lightning or rowbank.transformers; and"
                " initialise it with one of nn.init's uniform, normal or constant fills"
            )

    def read(self, ids: Ids | None, state: str | None = None, pinned: bool = False) -> torch.Tensor:
        """The weights or that `state` of some ids, or of all.

        All the weights are kept until they change, and if `pinned` even where others may change
        them, since the caller has asked for their address.
        """
        self.check_whole(None if ids is None else len(ids))
        if state:
            check_state_name(self.stored(), state)
            some = id_array(range(self.shape[0]) if ids is None else ids)
            values = read_state(self.handle, some, state)
            return torch.from_numpy(values.reshape(len(some), *state_shapes(self.bound)[state]))
        job, form = self.trainer.job, (self.parameter.device, self.parameter.dtype)
        record = self.readable().record
        if ids is not None:
            return self.handle.read(id_array(ids)).to(*form)
        stamp, sees_all = (
            (job.changes, record.generation, self.shape, form),
            job.is_synchronous and job.epoch > 0,
        )
        if self._whole is None or self._whole[0] != stamp or not (pinned or sees_all):
            self.log_once(
                "is used whole, so all its %d rows are fetched after each change", self.shape[0]
            )
            self._whole = stamp, self.read(range(self.shape[0]))
        return self._whole[1]

    def forget_whole(self) -> None:
        self._whole = None

    def write(
        self, ids: Ids | None, values: torch.Tensor, state: str | None = None, together: bool = True
    ) -> None:
        """Replace weights or that `state`. If `together`, every rank calls and rank 0 writes.

        That is what copies of a parameter under DDP do: each rank changes its own in the same way.
        """
        ids, self._whole = range(self.shape[0]) if ids is None else ids, None
        handle, job = self.handle, self.trainer.job
        if state:
            check_state_name(self.bound, state)

        def write() -> None:
            with job.changing(f"write to table {self.name!r}"):
                self.trainer.catalog.following(lambda: write_values(handle, ids, values, state))

        for _ in chunks(self.bound, ids, values, bool(state)):  # This checks them all first.
            pass
        if not awaits_group():
            job.on_rank_zero(write) if together else write()
        if state:
            self.has_unwanted_state = False
        elif self.unwanted_rows > 0:
            self.unwanted_rows -= len(ids)
            if self.unwanted_rows <= 0 and self.has_unwanted_state and not awaits_group():
                handle.reset_optimizer(self.bound.optimizer())  # It went with the old rows.
                self.has_unwanted_state = False

    def resize(self, rows: int) -> None:
        self._rows = rows
        if self.bound.spec.num_embeddings and not awaits_group():
            self.handle.resize(rows)

    def initialise(self, init: Initialiser) -> bool:
        """If the table is untrained, replace it by an empty one with that initialiser."""
        catalog, found = self.trainer.catalog, self.handle._find()
        if found.step or (self.unwanted_rows > 0 and found.rows):
            return False

        def replace() -> None:
            with catalog.job.changing(f"initialise table {self.name!r}"):
                record = catalog.renew(self.handle._find().table)
                record.spec.init.CopyFrom(init_spec(init))
                record.spec.ClearField("padding_id")
                record.confirmed, record.unsaved, record.seeded = time.time(), True, False
                with catalog.creating([pb.Creation(table=record)], replace=True):
                    pass

        if not awaits_group():
            catalog.job.on_rank_zero(lambda: catalog.connection.following(replace))
            self.handle._find()
        self.unwanted_rows, self._whole = 0, None
        return True

    def _bind(self, bound: BoundTable) -> None:
        self.bound, bound.is_in_module = bound, True
        bound.has_own_rule = self.can_train and self._stepper is not Stepper.TORCH_OPTIMIZER
        bound.parameters.add(self)
