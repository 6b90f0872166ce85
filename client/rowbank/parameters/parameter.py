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
    function_inputs,
    gradient_hooks,
    hide_from_compiler,
    hide_marks_from_ddp,
    native,
    not_compiled,
    swap_contents,
    torch_caller,
    tree_map_only,
    without_dispatch_modes,
)
from . import following
from .batching import note_unserved, served
from .gradient import DenseGradient, RemoteGradient, relayed, torch_gradient
from .lookups import on_own_rows, read_arguments
from .rules import reader_for
from .scaling import watch_scalers
from .sources import TableRows
from .table import MAX_WHOLE_BYTES, REAL_SHAPE, RemoteTable, Stepper
from .tensors import (
    FUNCTION,
    Form,
    LazyView,
    Recipe,
    RemoteTensor,
    are_same,
    constant_of,
    is_metadata,
    name_of,
    operate,
    plain_outputs,
    refuse_use,
)

_SHAPES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "nbytes", "stride"),
    *("__len__", "names"),
}
_OWN = {"requires_grad_", "register_post_accumulate_grad_hook", "retain_grad", "register_hook"}
_GRADIENT_CHORES = PARAMETER_MOVERS | OPTIMIZER_CHORES
_GIVEN_THE_REAL = {*PARAMETER_MOVERS, "register_multi_grad_hook"}
_ARGUMENTS = {f: list(inspect.signature(f).parameters)[2:] for f in (F.embedding, F.embedding_bag)}


class RemoteParameter(RemoteTensor, nn.Parameter):
    """A table's weight. Operations on it fetch the rows that they need."""

    _table: RemoteTable
    _gradients: dict[Form, RemoteGradient]  # What `grad` has given since it was last set.
    _for_chores: dict[Form, RemoteGradient]  # Torch does not keep these, so they serve every step.

    @property
    def grad(self) -> Any:
        table = self._table
        if table.is_hidden:
            return None
        with native():
            real = torch.Tensor.grad.__get__(self)  # type: ignore[attr-defined, union-attr]
            dtype, device = self.dtype, self.device
        if real is None and table.stepper is not Stepper.SPARSE_OPTIMIZER:
            return None
        caller = (frame := torch_caller(_GRADIENT_CHORES)) and frame.f_code.co_name
        if caller in PARAMETER_MOVERS:
            return real
        if table.stepper is not Stepper.SPARSE_OPTIMIZER:
            is_there = table.stepper is Stepper.TORCH_OPTIMIZER or not _calling_optimizer()
        elif optimizer := _calling_optimizer():  # Only its own may unscale it or zero it.
            is_there, dtype = hasattr(optimizer, "tables"), torch.float32
        else:  # Another rank may have a gradient, and then this one must take part in its norm.
            is_there = table.is_trainable() and (
                table.trainer.job.peers > 1 or table in table.trainer.store.owners()
            )
        if not is_there:
            return None
        made = self._for_chores if caller else self._gradients
        if (form := Form(table.shape, dtype, device)) not in made:
            made[form] = RemoteGradient(Recipe(DenseGradient(table)), form)
        return made[form]

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        table = self._table
        if any(value is own for own in self._gradients.values()):
            return
        if value is None or not torch_caller(PARAMETER_MOVERS):
            if value is not None and value.shape != self.shape:
                raise InvalidInput(
                    f"the gradient of table {table.name!r} must have shape {self.shape}"
                )
            values = None if value is None or constant_of(value) == 0 else value.detach().clone()
            if values is not None and table.stepper is Stepper.BACKWARD and values.any():
                raise InvalidInput(
                    f"table {table.name!r} is updated during backward, so nothing would apply this"
                    " gradient; let your optimizer step the table, or use fused=False"
                )
            table.zero_gradient()
            while self._gradients:
                self._gradients.popitem()[1]._recipe.source.is_dropped = True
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
        """More rows than the table has make it grow, which is how transformers resizes one.

        As in torch, earlier views keep the earlier values, so that they can be assigned back.
        """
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
        if are_same(values, self):
            return
        rows, former = table.shape[0], self._recipe.source.former
        is_kept = table.unwanted_rows <= 0 and 0 < 4 * self.numel() <= MAX_WHOLE_BYTES
        with torch.inference_mode(False):
            kept = table.read(range(rows)) if is_kept else None
        if len(values) > rows:
            table.resize(len(values))
        self.detach().copy_(values)
        former.append(kept)
        self._recipe = Recipe(TableRows(table, former=[]), tracked=True)
        with native():
            real = self.detach().to(values.device, values.dtype)
            torch.Tensor.data.__set__(self, real)  # type: ignore[attr-defined]

    def follow_marks(self) -> None:
        following.follow_marks(self._table)

    def share_state(self, optimizer: torch.optim.Optimizer, constant: RemoteTensor) -> None:
        """Start the optimizer's state on the shards, and make that entry of it a view of them.

        The state keeps its tensors, since a checkpoint is about to be loaded into them.
        """
        state = optimizer.state.get(self, {})
        before, names = dict(state), [name for name, own in state.items() if own is constant]
        for table, group in following._held(optimizer) if names else ():
            if table is self._table and table.is_trainable():
                following._prepare(table, reader_for(optimizer, table.name)(group), optimizer)
                if state[names[0]].shape == constant.shape:
                    constant._recipe = state[names[0]]._recipe
                state.update(before)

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
            if name == "view_as" and torch_caller({"get_gradient_edge"}):
                refuse_use(table, "give a gradient edge, though the weight takes hooks")
            # The shards combine gradients. A rank may have none, and NCCL refuses a sparse one.
            is_apart = name == "requires_grad" and (
                table.is_sparse or table.stepper is not Stepper.TORCH_OPTIMIZER
            )
            if is_apart and torch_caller(DDP_CHOOSERS):
                return False
            if name == "share_memory_":
                _refuse_sharing(first)
            if name == "register_hook":
                if not table.is_sparse:
                    table.check_whole()
                args = (first, relayed(table, args[1]))
            if name in _OWN or is_metadata(func, name) or torch_caller(_GIVEN_THE_REAL):
                with native():
                    return func(*args, **kwargs)
        for own in function_inputs():
            if isinstance(own, RemoteParameter) and own.requires_grad:
                refuse_use(own._table, FUNCTION)
        if func is torch.autograd.grad:
            return _grad(*plain_outputs(args, kwargs), **kwargs)
        if func is torch.autograd.backward:
            args, kwargs = (
                plain_outputs(args, kwargs),
                kwargs | {"inputs": _edges(kwargs["inputs"])},
            )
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
    call, weights = read_arguments(table, ids, settings), settings.get("per_sample_weights")
    if call is None or weights is not None:
        note_unserved(table, ids)
    if call is None:
        return on_own_rows(table, ids, settings)
    out = served(call, ids, settings.get("offsets")) if weights is None else None
    return call.shaped(call.call(ids, weights).run()[1] if out is None else out, ids)


def _edges(inputs: Any) -> Any:
    with native():
        return tree_map_only(RemoteParameter, get_gradient_edge, inputs)


def _grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.autograd.grad`. The tables' gradients go to a store of their own."""
    tables = {at: own._table for at, own in enumerate(inputs) if isinstance(own, RemoteParameter)}
    if tables and (kwargs.get("create_graph") or kwargs.get("is_grads_batched")):
        raise InvalidInput(
            f"the gradient of table {next(iter(tables.values())).name!r} can be neither"
            " differentiated nor batched; take it for the table's output, or keep the table local"
            " with exclude="
        )
    stores = {table.trainer: GradientStore(table.trainer.catalog) for table in tables.values()}
    zeros, kwargs["materialize_grads"] = kwargs.get("materialize_grads"), False
    kwargs["allow_unused"] = kwargs.get("allow_unused") or zeros
    try:
        for trainer, store in stores.items():
            trainer.captured = store
        results: list[Any] = list(torch.autograd.grad(outputs, _edges(inputs), *args, **kwargs))
    finally:
        for trainer in stores:
            trainer.captured = None
    for at, table in tables.items():
        if results[at] is not None:
            results[at] = torch_gradient(table, stores[table.trainer].own_sum(table))
    return tuple(torch.zeros_like(i) if zeros and r is None else r for r, i in zip(results, inputs))


def _refuse_sharing(parameter: RemoteParameter) -> NoReturn:
    raise InvalidInput(
        f"table {parameter._table.name!r} cannot be shared with another process. Connect and"
        ' offload there, with if_exists="attach" or read_only=True, or send rb.localize(model)'
    )


def make_remote(parameter: Any, table: RemoteTable) -> None:
    gradient, parameter.grad = parameter.grad, None
    device = "cpu" if parameter.is_meta else parameter.device
    # Code that bypasses rowbank gets no usable number. NCCL's check would refuse a NaN.
    real = torch.full(REAL_SHAPE, torch.inf, dtype=parameter.dtype, device=device)
    hooks = gradient_hooks(parameter)
    if parameter.is_meta:
        swap_contents(parameter, nn.Parameter(real, parameter.requires_grad))
    else:
        parameter.data = real.double()  # A change of type makes autograd forget the old shape.
        parameter.data = real
    hooks.update({key: relayed(table, hook) for key, hook in hooks.items()})
    parameter.__class__, table.parameter = RemoteParameter, parameter
    parameter._table, parameter._gradients, parameter._for_chores = table, {}, {}
    parameter._recipe = Recipe(TableRows(table, former=[]), tracked=True)
    parameter.grad = None if table.stepper is Stepper.BACKWARD else gradient
    ForkingPickler.register(RemoteParameter, _refuse_sharing)
    hide_from_compiler(RemoteParameter, LazyView, RemoteGradient)
    hide_marks_from_ddp(RemoteParameter)
    if table.stepper is Stepper.BACKWARD:
        watch_scalers()
        following.follow_marks(table, is_step=False)
    else:
        following.install()
