"""`weight.grad`: a dense tensor to its users, and a few rows in the ledger.

Zeroing, scaling, clipping and norms work on those rows alone, so on a table of any size.
"""

from typing import Any, NamedTuple

import torch

from ..direct.views import name_of
from ..dtensors import gathered
from ..torch_private import FOREACH_PREFIX, check_and_unscale, not_compiled
from .ledger import SparseRows
from .table import FollowedTable
from .tensors import LazyView, Recipe, RemoteTensor

_ELEMENTWISE = {
    *("mul_", "div_", "__imul__", "__itruediv__", "__idiv__", "true_divide_", "neg_", "sign_"),
    *("clamp_", "clip_", "clamp_min_", "clamp_max_", "nan_to_num_"),
}
_NORMS = {"norm": "p", "linalg_vector_norm": "ord"}


class DenseGradient(NamedTuple):
    """The source of the gradient's values, for the operations that need all of them."""

    table: FollowedTable

    def sparse(self) -> SparseRows:
        return self.table.follower.ledger.joint(self.table.name, self.table.dim)

    def fetch(self, tracked: bool, pinned: bool) -> torch.Tensor:
        self.table.check_whole()
        (ids, rows), parameter = self.sparse(), self.table.parameter
        with torch.inference_mode(False):
            dense = rows.new_zeros(self.table.shape).index_copy_(0, ids, rows)
            return dense.to(parameter.device, parameter.dtype)

    def store(self, values: torch.Tensor) -> None:
        """The rows that were looked up still count as such, even if they are now zero."""
        values = values.to("cpu", torch.float32)
        kept = values.ne(0).any(1).index_fill_(0, self.sparse().ids, True)
        rows = SparseRows(kept.nonzero()[:, 0], values[kept])
        self.table.follower.ledger.replace(self.table.name, rows)


class RemoteGradient(LazyView):
    """The gradient of a followed table, summed over all ranks as DDP would have it."""

    @classmethod
    def of(cls, table: FollowedTable) -> "RemoteGradient":
        return cls(Recipe(DenseGradient(table)), table.parameter)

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
        if isinstance(first, RemoteGradient):
            source = first._recipe.source
            if name == "zero_":
                source.table.follower.ledger.zero(source.table.name)
                return first
            if name in _ELEMENTWISE and _changed_rows(func, source, args[1:], kwargs):
                return first
            if name in _NORMS and _is_plain_norm(_NORMS[name], args[1:], kwargs):
                rows = source.sparse().rows
                values = torch.cat([rows.reshape(-1), rows.new_zeros(1)])  # For the other rows.
                return func(values.to(first.dtype), *args[1:], **kwargs).to(first.device)
        return LazyView.__torch_function__(func, types, args, kwargs)


def _is_plain_norm(order: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is over all elements, and does not count how many of them are zero."""
    p = args[0] if args else kwargs.get(order, 2)
    whole = len(args) <= 1 and kwargs.get("dim") is None and not kwargs.get("keepdim")
    return whole and (p in ("fro", None) or (isinstance(p, int | float) and p >= 0))


def _changed_rows(func: Any, source: DenseGradient, args: Any, kwargs: dict[str, Any]) -> bool:
    """Apply an element-wise change to the rows alone, if it would leave the other rows at zero."""
    given = [*args, *kwargs.values()]
    if any(isinstance(value, torch.Tensor) and value.numel() != 1 for value in given):
        return False

    def number(value: Any) -> Any:
        return float(gathered(value)) if isinstance(value, torch.Tensor) else value

    args, kwargs = [number(v) for v in args], {k: number(v) for k, v in kwargs.items()}
    # A NaN here comes of an overflow, and then the rows have NaNs too and the step is refused.
    if func(torch.zeros(1, device="cpu"), *args, **kwargs).nan_to_num().any():
        return False
    func(source.sparse().rows, *args, **kwargs)
    return True


def _each(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """One of torch's functions over lists of tensors, one tensor at a time."""
    method = torch.linalg.vector_norm if name == "norm" else getattr(torch.Tensor, name)
    return [
        method(tensor, *(v[at] if isinstance(v, list | tuple) else v for v in args[1:]), **kwargs)
        for at, tensor in enumerate(args[0])
    ]


def _unscale(gradients: Any, found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    """A GradScaler's check and division. All ranks find the same, since they share the rows."""
    if plain := [own for own in gradients if not isinstance(own, RemoteGradient)]:
        check_and_unscale(plain, found_inf, inverse_scale)
    if torch.cuda.is_initialized():  # The scaler copied the scale here without waiting.
        torch.cuda.current_stream().synchronize()
    for own in gradients:
        if isinstance(own, RemoteGradient):
            rows = own._recipe.source.sparse().rows
            if not rows.isfinite().all():
                found_inf.fill_(1)
            rows.mul_(float(inverse_scale))
