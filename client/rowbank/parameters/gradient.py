"""`weight.grad`: a dense tensor to its users, and a few rows in the store.

Zeroing, scaling and the 2-norm leave those rows as they are, so they work at any size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rowbank_proto.errors import InvalidInput

from ..exchange.device_transfer import wait_for_gpus
from ..exchange.store import SparseRows
from ..exchange.trainer import Trainer
from ..job.session import Outcome
from ..utils.dtensors import gathered
from ..utils.torch_private import FOREACH_PREFIX, backward_pass_id, check_and_unscale, not_compiled
from .graph import first_order
from .table import RemoteTable, Stepper
from .tensors import LazyView, RemoteTensor, name_of

_PRODUCTS = {"mul_", "__imul__"}
_QUOTIENTS = {"div_", "__itruediv__", "__idiv__", "true_divide_"}
_ELEMENTWISE = {"neg_", "sign_", "clamp_", "clip_", "clamp_min_", "clamp_max_", "nan_to_num_"}
_NORMS = {"norm": "p", "linalg_vector_norm": "ord"}


def dense_gradient(table: RemoteTable, rows: SparseRows) -> torch.Tensor:
    table.check_whole()
    with torch.inference_mode(False):
        dense = rows.rows.new_zeros(table.shape).index_copy_(0, *rows)
        return dense.to(table.parameter.device, table.parameter.dtype)


def torch_gradient(table: RemoteTable, rows: SparseRows) -> torch.Tensor:
    """As autograd would give it, which is sparse under `sparse=True`."""
    if not table.is_sparse:
        return dense_gradient(table, rows)
    values = torch.sparse_coo_tensor(rows.ids[None], rows.rows, table.shape, check_invariants=False)
    return values.to(table.parameter.device, table.parameter.dtype)


def sparse_rows(values: torch.Tensor, looked_up: torch.Tensor) -> SparseRows:
    """The rows that were looked up still count as such, even if they are now zero."""
    values = values.detach().to("cpu", torch.float32)
    if values.is_sparse:
        values = values.coalesce()
        return SparseRows(values.indices()[0], values.values())
    kept = values.ne(0).any(1).index_fill_(0, looked_up, True)
    return SparseRows(kept.nonzero()[:, 0], values[kept])


@dataclass(eq=False)
class DenseGradient:
    """The source of the gradient's values, for the operations that need all of them."""

    table: RemoteTable
    is_dropped: bool = False  # The parameter has had its `grad` set since.

    def fetch(self, tracked: bool, pinned: bool) -> torch.Tensor:
        table = self.table
        if self.is_dropped:
            raise InvalidInput(
                f"this gradient of table {table.name!r} has been dropped or replaced; to keep one,"
                " clone() it before zero_grad"
            )
        dense = dense_gradient(table, table.trainer.store.joint(table))
        is_graph = table.is_second_order and torch.is_grad_enabled()
        return first_order(dense, f"table {table.name!r}") if is_graph else dense

    def store(self, values: torch.Tensor) -> None:
        store = self.table.trainer.store
        store.replace(self.table, sparse_rows(values, store.joint(self.table).ids))


class RemoteGradient(LazyView):
    """A table's gradient, summed over all ranks as DDP would have it."""

    def _detached(self) -> RemoteTensor:
        return self

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, first = name_of(func), kwargs or {}, args[0] if args else None
        if func is check_and_unscale:
            return _unscale(*args)
        if name.startswith(FOREACH_PREFIX) and name.endswith(("_", "_norm")):
            return _each(name.removeprefix(FOREACH_PREFIX), args, kwargs)
        if isinstance(first, RemoteGradient) and not first._recipe.source.is_dropped:
            table = first._recipe.source.table
            if name == "coalesce" and table.is_sparse:
                return torch_gradient(table, table.trainer.store.joint(table)).coalesce()
            if name == "zero_":
                table.zero_gradient()
                return first
            if name in _PRODUCTS | _QUOTIENTS | _ELEMENTWISE and _changed(
                func, table, args[1:], kwargs
            ):
                return first
            is_graph = table.is_second_order and torch.is_grad_enabled()
            if (
                name in _NORMS
                and not is_graph
                and (p := _order(_NORMS[name], args[1:], kwargs)) is not None
            ):
                return func(_norm_terms(table, p).to(first.dtype), *args[1:], **kwargs).to(
                    first.device
                )
        return LazyView.__torch_function__(func, types, args, kwargs)


def inspect(trainer: Trainer) -> Outcome:
    """The shards' verdict on the gradients that await an optimizer. Every rank calls this."""
    tables: Any = trainer.store.owners()
    for table in tables:
        table.check_step()
    return trainer.inspect(tables)


def _order(keyword: str, args: Any, kwargs: dict[str, Any]) -> float | None:
    """That of a norm, if it is over all elements and does not count how many are zero."""
    p = args[0] if args else kwargs.get(keyword)
    p = 2 if p in ("fro", None) else p
    whole = len(args) <= 1 and kwargs.get("dim") is None and not kwargs.get("keepdim")
    return p if whole and isinstance(p, int | float) and p >= 0 else None


def _norm_terms(table: RemoteTable, order: float) -> torch.Tensor:
    """Numbers that have the gradient's norm."""
    if order == 2 and backward_pass_id() == -1:
        table.trainer.store.drop_failed()
        if (squared := table.trainer.known_norm(table.bound)) is None:
            squared = inspect(table.trainer).squared_norms.get(table.name, 0.0)
        return torch.full([1], math.sqrt(squared), dtype=torch.float64, device="cpu")
    rows = table.trainer.store.joint(table).rows
    return torch.cat([rows.reshape(-1), rows.new_zeros(1)])  # For the other rows.


def _changed(func: Any, table: RemoteTable, args: Any, kwargs: dict[str, Any]) -> bool:
    """Make an element-wise change to the rows alone, if it would leave the other rows at zero."""
    if any(isinstance(v, torch.Tensor) and v.numel() != 1 for v in (*args, *kwargs.values())):
        return False

    def number(value: Any) -> Any:
        return float(gathered(value)) if isinstance(value, torch.Tensor) else value

    args, kwargs = [number(v) for v in args], {k: number(v) for k, v in kwargs.items()}
    if name_of(func) in _PRODUCTS | _QUOTIENTS and not kwargs.get("rounding_mode"):
        one = torch.ones(1, dtype=torch.float64, device="cpu")
        table.trainer.scale(table, clip=float(func(one, *args, **kwargs)))
        return True
    if func(torch.zeros(1, device="cpu"), *args, **kwargs).any():
        return False
    func((sums := table.trainer.store.joint(table)).rows, *args, **kwargs)
    table.trainer.store.replace(table, sums)
    return True


def _each(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """One of torch's functions over lists of tensors, one tensor at a time."""
    method = torch.linalg.vector_norm if name == "norm" else getattr(torch.Tensor, name)
    return [
        method(tensor, *(v[at] if isinstance(v, list | tuple) else v for v in args[1:]), **kwargs)
        for at, tensor in enumerate(args[0])
    ]


def _unscale(gradients: Any, found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    """A GradScaler's check and division. All ranks find the same, since the shards tell them."""
    if inverse_scale.is_cpu:  # The scaler copied both here from the loss's device, without waiting.
        wait_for_gpus()
    if plain := [own for own in gradients if not isinstance(own, RemoteGradient)]:
        check_and_unscale(plain, found_inf, inverse_scale)
    tables = [own._recipe.source.table for own in gradients if isinstance(own, RemoteGradient)]
    for table in tables:
        table.trainer.scale(table, unscale=float(inverse_scale))
        table.is_scaled, table.has_overflowed = True, False
    outcomes = {trainer: inspect(trainer) for trainer in dict.fromkeys(t.trainer for t in tables)}
    if any(table.name in outcomes[table.trainer].non_finite for table in tables):
        found_inf.fill_(1)
        drop_overflow(tables)


def drop_overflow(tables: list[RemoteTable]) -> None:
    """A SparseOptimizer drops gradients as it steps, and that step is about to be skipped."""
    for table in tables:
        if table.stepper is Stepper.SPARSE_OPTIMIZER:
            table.zero_gradient()
            table.has_overflowed = True


def relayed(table: RemoteTable, hook: Callable[[torch.Tensor], Any]) -> Callable[[Any], None]:
    """A hook for the real parameter, which gives the user's the table's gradient of that pass."""

    def relay(_: Any) -> None:
        store, backward = table.trainer.captured or table.trainer.store, backward_pass_id()
        rows = store.take(table, backward)
        changed = hook(gradient := torch_gradient(table, rows))
        store.add_rows(
            table, backward, sparse_rows(gradient if changed is None else changed, rows.ids)
        )

    return relay
