"""Turning a parameter, in place, into one that stands for a table on the shards.

Its real storage shrinks to one element, and its class changes. So every holder of the parameter
sees the change, while torch's compiled code, such as DDP's reducer, sees a tiny dense parameter.
"""

import functools
import inspect
import sys
from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge

from rowbank_proto.errors import InvalidInput

from ..checks import integer_array
from ..direct.views import name_of
from ..torch_private import (
    PARAMETER_MARKERS,
    PARAMETER_MOVERS,
    hide_from_fully_shard,
    native,
    not_compiled,
    swap_contents,
    without_dispatch_modes,
)
from ..tracing import refuse_tracing
from . import stepping
from .foresight import served
from .gradient import DenseGradient, RemoteGradient
from .ledger import Ledger
from .lookups import JointLookup, TableCall, bagged, host_ids, on_own_rows
from .table import REAL_SHAPE, FollowedTable
from .tensors import Recipe, RemoteTensor, TableRows, is_metadata, operate

_SHAPES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "nbytes", "stride"),
    *("__len__", "names"),
}
_OWN = {"requires_grad_", "register_post_accumulate_grad_hook", "retain_grad"}
_SIGNATURES = {func: inspect.signature(func) for func in (F.embedding, F.embedding_bag)}


def _torch_caller(names: Container[str] = PARAMETER_MOVERS) -> bool:
    """Whether one of torch's functions with those names is making this call.

    Those that move or copy a parameter get its real element, and must not fetch the table.
    """
    frame: Any = sys._getframe(2)
    for _ in range(7):
        if frame.f_code.co_name in names and frame.f_globals["__name__"].startswith("torch."):
            return True
        if (frame := frame.f_back) is None:
            break
    return False


class RemoteParameter(RemoteTensor, nn.Parameter):
    """A table's weight. Operations on it fetch the rows that they need."""

    _table: FollowedTable

    @property
    def grad(self) -> Any:
        with native():
            real = torch.Tensor.grad.__get__(self)  # type: ignore[attr-defined, union-attr]
        if real is None or self._table.is_being_stepped():
            return None
        if _torch_caller():
            return real
        own, form = vars(self).get("_gradient"), (self.shape, self.dtype, self.device)
        if own is None or (own.shape, own.dtype, own.device) != form:
            own = self._gradient = RemoteGradient.of(self._table)
        return own

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        table = self._table
        if value is not None and value is vars(self).get("_gradient"):
            return
        if not _torch_caller():
            if value is not None and value.shape != self.shape:
                raise InvalidInput(
                    f"the gradient of table {table.name!r} must have shape {self.shape}"
                )
            dense = None if value is None else value.detach().to_dense().clone()
            table.follower.ledger.zero(table.name)
            if dense is not None:
                DenseGradient(table).store(dense)
                value = table.leaf_gradient()
        with native():
            torch.Tensor.grad.__set__(self, value)  # type: ignore[attr-defined, union-attr]

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """More rows than the table has make it grow, which is how transformers resizes one."""
        table = self._table
        if _torch_caller():
            with native():
                return torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        if values.dim() != 2 or values.shape[1] != table.dim or len(values) < table.shape[0]:
            raise InvalidInput(
                f"table {table.name!r} has shape {tuple(table.shape)} and can only gain rows, so it"
                f" cannot take {tuple(values.shape)}; reshape it before rb.offload"
            )
        if len(values) > table.shape[0]:
            table.resize(len(values))
        self.detach().copy_(values)

    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        """A copy of the model, such as an average of its weights, has a plain local table."""
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, first = name_of(func), kwargs or {}, args[0] if args else None
        if func in _SIGNATURES and isinstance(args[1], RemoteParameter):
            return _look_up(func, args, kwargs)
        if isinstance(first, RemoteParameter):
            if name in _SHAPES:
                return func(_shaped(first._table.shape, first.dtype), *args[1:], **kwargs)
            if name == "view_as" and _torch_caller(PARAMETER_MARKERS):
                # torch hangs its hook on this, and would step the table a second time.
                return torch.zeros((), device="cpu", requires_grad=True).view(())
            if name in _OWN or is_metadata(func, name) or _torch_caller():
                with native():
                    return func(*args, **kwargs)
            if name == "register_hook":
                raise InvalidInput(
                    f"table {first._table.name!r} cannot call a hook with its gradient; change"
                    " weight.grad after backward, or use register_post_accumulate_grad_hook"
                )
        if func is torch.autograd.grad:
            return _grad(*args, **kwargs)
        return operate(func, name, args, kwargs)


@functools.lru_cache(1024)
def _shaped(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    with without_dispatch_modes():
        return torch.empty(shape, dtype=dtype, device="meta")


def _look_up(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    ids, weight = args[:2]
    settings = dict(zip(list(_SIGNATURES[func].parameters)[2:], args[2:])) | kwargs
    table: FollowedTable = weight._table
    refuse_tracing(table.name)
    if (padding := settings.get("padding_idx")) is not None and padding < 0:
        padding += table.shape[0]
    settings["padding_idx"] = padding
    mode = settings.get("mode", "mean") if func is F.embedding_bag else None
    weights, offsets = settings.get("per_sample_weights"), settings.get("offsets")
    values = host_ids(table, ids)
    offsets = (
        None if offsets is None else integer_array(offsets, f"the offsets for table {table.name!r}")
    )
    call = bagged(
        TableCall(table, mode, padding, bool(settings.get("include_last_offset"))), values, offsets
    )
    usual = mode in (None, "sum", "mean") and settings.get("max_norm") is None
    if weights is not None:
        usual = usual and mode == "sum" and weights.shape == ids.shape and not weights.requires_grad
    if call is None or not usual or settings.get("scale_grad_by_freq"):
        return on_own_rows(func, table, ids, settings)
    if weights is not None:
        return JointLookup([call], weights.reshape(-1).cpu()).output(0, ids)
    lookup, at = served(call, values, offsets) or (JointLookup([call]), 0)
    return lookup.output(at, ids)


def _grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.autograd.grad`. The tables' gradients go to a ledger of their own."""
    if any(
        isinstance(own, RemoteTensor) and not isinstance(own, RemoteParameter) for own in inputs
    ):
        raise InvalidInput("autograd.grad cannot take a view of a rowbank table; pass the table")
    tables = {at: own._table for at, own in enumerate(inputs) if isinstance(own, RemoteParameter)}
    if kwargs.get("create_graph") or kwargs.get("is_grads_batched"):
        raise InvalidInput(
            f"the gradient of table {next(iter(tables.values())).name!r} can be neither"
            " differentiated nor batched; take it for the table's output, or keep the table local"
            " with exclude="
        )
    with native():
        edges = [get_gradient_edge(own) if at in tables else own for at, own in enumerate(inputs)]
    kept = {table.follower: table.follower.ledger for table in tables.values()}
    zeros, kwargs["materialize_grads"] = kwargs.get("materialize_grads"), False
    try:
        for follower in kept:
            follower.ledger = Ledger(follower.trainer)
        results: list[Any] = list(torch.autograd.grad(outputs, edges, *args, **kwargs))
        for at, table in tables.items():
            if results[at] is not None and (own := table.follower.ledger.own_sum(table.name)):
                table.check_whole()
                dense = own.rows.new_zeros(table.shape).index_copy_(0, *own)
                results[at] = dense.to(table.parameter)
    finally:
        for follower, ledger in kept.items():
            follower.ledger = ledger
    return tuple(torch.zeros_like(i) if zeros and r is None else r for r, i in zip(results, inputs))


def make_remote(table: FollowedTable) -> None:
    parameter = table.parameter
    gradient, parameter.grad = parameter.grad, None
    device = "cpu" if parameter.is_meta else parameter.device
    real = torch.full(REAL_SHAPE, torch.nan, dtype=parameter.dtype, device=device)
    if parameter.is_meta:
        swap_contents(parameter, nn.Parameter(real, parameter.requires_grad))
    else:
        parameter.data = real.double()  # A change of type makes autograd forget the old shape.
        parameter.data = real
    parameter.__class__ = RemoteParameter
    parameter._table, parameter._recipe = table, Recipe(TableRows(table), tracked=True)
    parameter.grad = gradient
    _install()


@functools.cache
def _install() -> None:
    """Tell torch what it cannot learn from the parameter itself."""
    stepping.install()
    if torch.distributed.is_available():
        hide_from_fully_shard(RemoteParameter)
