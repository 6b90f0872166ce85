"""Turning a parameter, in place, into one that stands for a table on the shards.

Its real storage shrinks to one element, and its class changes. So every holder of the parameter
sees the change, while torch's compiled code, such as DDP's reducer, sees a tiny dense parameter.
"""

import functools
import inspect
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge

from rowbank_proto.errors import InvalidInput

from ..exchange.store import GradientStore
from ..utils.torch_private import (
    DDP_CHOOSERS,
    FSDP_CHOOSERS,
    OPTIMIZER_CHORES,
    PARAMETER_MARKERS,
    PARAMETER_MOVERS,
    gradient_hooks,
    hide_from_compiler,
    native,
    not_compiled,
    swap_contents,
    torch_caller,
    without_dispatch_modes,
)
from . import following
from .batching import served
from .gradient import DenseGradient, RemoteGradient, dense_gradient, relayed
from .lookups import on_own_rows, read_arguments
from .scaling import watch_scalers
from .sources import Filled, TableRows
from .table import REAL_SHAPE, RemoteTable, Stepper
from .tensors import Form, LazyView, Recipe, RemoteTensor, is_metadata, name_of, operate, source_of

_SHAPES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "nbytes", "stride"),
    *("__len__", "names"),
}
_OWN = {"requires_grad_", "register_post_accumulate_grad_hook", "retain_grad"}
_ARGUMENTS = {f: list(inspect.signature(f).parameters)[2:] for f in (F.embedding, F.embedding_bag)}


class RemoteParameter(RemoteTensor, nn.Parameter):
    """A table's weight. Operations on it fetch the rows that they need."""

    _table: RemoteTable

    @property
    def grad(self) -> Any:
        table = self._table
        if table.is_hidden:
            return None
        with native():
            real = torch.Tensor.grad.__get__(self)  # type: ignore[attr-defined, union-attr]
            dtype, device = self.dtype, self.device
        if (real is not None or table.stepper is Stepper.SPARSE_OPTIMIZER) and torch_caller(
            PARAMETER_MOVERS
        ):
            return real
        if table.stepper is not Stepper.SPARSE_OPTIMIZER:
            is_there = real is not None
        elif optimizer := _calling_optimizer():  # Only its own may unscale it or zero it.
            is_there, dtype = hasattr(optimizer, "tables"), torch.float32
        else:  # Another rank may have a gradient, and then this one must take part in its norm.
            is_there = table.is_trainable() and (
                table.trainer.job.peers > 1 or table in table.trainer.store.owners()
            )
        if not is_there:
            return None
        if vars(self).get("_gradient_form") != (form := Form(table.shape, dtype, device)):
            self._gradient, self._gradient_form = RemoteGradient.of(table, form), form
        return self._gradient

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        table = self._table
        if value is not None and value is vars(self).get("_gradient"):
            return
        if value is None or not torch_caller(PARAMETER_MOVERS):
            if value is not None and value.shape != self.shape:
                raise InvalidInput(
                    f"the gradient of table {table.name!r} must have shape {self.shape}"
                )
            source = None if value is None else source_of(value)
            is_zero = isinstance(source, Filled) and source.changed is None and not source.value
            values = None if value is None or is_zero else value.detach().clone()
            table.zero_gradient()
            if values is not None:
                DenseGradient(table).store(values)
            value = None if value is None else table.leaf_gradient()
        with native():
            torch.Tensor.grad.__set__(self, value)  # type: ignore[attr-defined, union-attr]

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """More rows than the table has make it grow, which is how transformers resizes one."""
        table = self._table
        if torch_caller(PARAMETER_MOVERS):
            with native():
                return torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        if values.dim() != 2 or values.shape[1] != table.dim or len(values) < table.shape[0]:
            raise InvalidInput(
                f"table {table.name!r} has shape {tuple(table.shape)} and can only gain rows, so it"
                f" cannot take {tuple(values.shape)}; reshape it before rb.offload"
            )
        if values.is_meta:
            raise InvalidInput(f"table {table.name!r} cannot take values from the meta device")
        if len(values) > table.shape[0]:
            table.resize(len(values))
        self.detach().copy_(values)

    def follow_marks(self) -> None:
        following.follow_marks(self._table)

    def __hash__(self) -> int:
        """FSDP2 asks whether each parameter is among its `ignored_params`. A table always is."""
        if frame := torch_caller(FSDP_CHOOSERS, depth=1):
            frame.f_locals["ignored_params"].add(self)
            if sharding := torch_caller({"fully_shard"}):
                self._table.compute_dtype = sharding.f_locals["mp_policy"].param_dtype
        return id(self)

    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        """A copy of the model, such as an average of its weights, has a plain local table."""
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, first = name_of(func), kwargs or {}, args[0] if args else None
        if func in _ARGUMENTS and isinstance(args[1], RemoteParameter):
            return _look_up(func, args, kwargs)
        if isinstance(first, RemoteParameter):
            table = first._table
            if name in _SHAPES:
                return func(_shaped(table.shape, first.dtype), *args[1:], **kwargs)
            if name == "view_as" and torch_caller(PARAMETER_MARKERS):
                # torch hangs its hook on this, and would step the table a second time.
                return torch.zeros((), device="cpu", requires_grad=True).view(())
            is_stepped = name == "requires_grad" and table.stepper is not Stepper.TORCH_OPTIMIZER
            if is_stepped and torch_caller(DDP_CHOOSERS):
                return False  # The shards combine its gradients, and a rank may have none.
            if name == "share_memory_":
                _refuse_sharing(first)
            if name == "register_hook":
                if not table.is_sparse:
                    table.check_whole()
                args = (first, relayed(table, args[1]))
            if (
                name in _OWN
                or name == "register_hook"
                or is_metadata(func, name)
                or torch_caller(PARAMETER_MOVERS)
            ):
                with native():
                    return func(*args, **kwargs)
        if func is torch.autograd.grad:
            return _grad(*args, **kwargs)
        if func in (torch.autograd.backward, torch.Tensor.backward):  # It is among `inputs`.
            with native():
                return func(*args, **kwargs)
        return operate(func, name, args, kwargs)


def _calling_optimizer() -> torch.optim.Optimizer | None:
    frame = torch_caller(OPTIMIZER_CHORES, depth=2)
    found = frame and frame.f_locals.get("optimizer", frame.f_locals.get("self"))
    return found if isinstance(found, torch.optim.Optimizer) else None


@functools.lru_cache(1024)
def _shaped(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    with without_dispatch_modes():
        return torch.empty(shape, dtype=dtype, device="meta")


def _look_up(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    ids, table = args[0], args[1]._table
    settings = dict(zip(_ARGUMENTS[func], args[2:])) | kwargs
    if func is F.embedding_bag:
        settings.setdefault("mode", "mean")
    if (call := read_arguments(table, ids, settings)) is None:
        return on_own_rows(table, ids, settings)
    weights = settings.get("per_sample_weights")
    out = served(call, ids, settings.get("offsets")) if weights is None else None
    return call.shaped(call.call(ids, weights).run()[1] if out is None else out, ids)


def _grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.autograd.grad`. The tables' gradients go to a store of their own."""
    if any(isinstance(own, LazyView) for own in inputs):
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
    stores = {table.trainer: GradientStore(table.trainer.catalog) for table in tables.values()}
    zeros, kwargs["materialize_grads"] = kwargs.get("materialize_grads"), False
    kwargs["allow_unused"] = kwargs.get("allow_unused") or zeros
    try:
        for trainer, store in stores.items():
            trainer.captured = store
        results: list[Any] = list(torch.autograd.grad(outputs, edges, *args, **kwargs))
    finally:
        for trainer in stores:
            trainer.captured = None
    for at, table in tables.items():
        if results[at] is not None:
            results[at] = dense_gradient(table, stores[table.trainer].own_sum(table))
    return tuple(torch.zeros_like(i) if zeros and r is None else r for r, i in zip(results, inputs))


def _refuse_sharing(parameter: RemoteParameter) -> NoReturn:
    raise InvalidInput(
        f"table {parameter._table.name!r} cannot be shared with another process. Connect and"
        ' offload there, with if_exists="attach" or read_only=True, or send rb.localize(model)'
    )


def make_remote(parameter: Any, table: RemoteTable) -> None:
    gradient, parameter.grad = parameter.grad, None
    device = "cpu" if parameter.is_meta else parameter.device
    real = torch.full(REAL_SHAPE, torch.nan, dtype=parameter.dtype, device=device)
    hooks = gradient_hooks(parameter)
    if parameter.is_meta:
        swap_contents(parameter, nn.Parameter(real, parameter.requires_grad))
    else:
        parameter.data = real.double()  # A change of type makes autograd forget the old shape.
        parameter.data = real
    hooks.update({key: relayed(table, hook) for key, hook in hooks.items()})
    parameter.__class__, table.parameter = RemoteParameter, parameter
    parameter._table, parameter._recipe = table, Recipe(TableRows(table), tracked=True)
    parameter.grad = gradient
    ForkingPickler.register(RemoteParameter, _refuse_sharing)
    hide_from_compiler(RemoteParameter, LazyView, RemoteGradient)
    if table.stepper is Stepper.BACKWARD:
        watch_scalers()
        following.follow_marks(table, is_step=False)
    else:
        following.install()
