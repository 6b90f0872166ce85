"""Driving the tables' updates as torch drives dense ones."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rowbank_proto.errors import InvalidInput, NonFiniteGradient

from .. import dtensors
from ..checks import number
from ..exchange.trainer import Pending, Trainer, non_finite
from ..modules.base import RemoteModule, remote_modules
from ..tables.bound import BoundTable
from ..torch_private import check_and_unscale, native
from .remote_state import OptimizerWithRemoteState


def _by_trainer(modules: list[RemoteModule]) -> dict[Trainer, list[Pending]]:
    found: dict[Trainer, list[Pending]] = {}
    for module in modules:
        found.setdefault(module._trainer, []).append(module.pending)
    return found


def _trained(model: Any) -> list[RemoteModule]:
    return [module for module in remote_modules(model) if module._trained_tables()]


def _require_stepped(modules: list[RemoteModule], what: str, advice: str = "") -> None:
    for module in modules:
        if module.fused:
            raise InvalidInput(
                f"{what} needs fused=False: table {module._trained_tables()[0].name!r} is updated"
                f" during backward{advice}"
            )


def _drop_overflow(modules: list[RemoteModule]) -> None:
    """Drop overflowed gradients now, since the step that would drop them will be skipped."""
    for module in modules:
        module._drop_gradients()
        module.pending.overflowed = True


class _Sentinel(torch.Tensor):
    """The gradient that a GradScaler finds for a table, through which it unscales the real ones.

    All of a table's optimizers share it, so the one being unscaled is known by its set of tables.
    """

    optimizers: list["weakref.ref[SparseOptimizer]"]  # The newest first.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is check_and_unscale:
            sentinels, found_inf, inverse_scale = args
            if torch.cuda.is_initialized():  # The scaler copied those two here without waiting.
                torch.cuda.current_stream().synchronize()
            optimizer = next(
                optimizer
                for reference in sentinels[0].optimizers
                if (optimizer := reference())
                and [id(_sentinel(table)) for table in optimizer.tables] == list(map(id, sentinels))
            )
            if not optimizer._unscale(float(inverse_scale)):
                found_inf.fill_(1)
            return None
        with native():
            return func(*args, **kwargs or {})


def _sentinel(table: BoundTable) -> _Sentinel:
    """The table's sentinel. This also makes the table's settings a parameter group."""
    if "params" not in table.group:
        table.group.update(params=[nn.Parameter(torch.zeros((), device="cpu"))], name=table.name)
    parameter = table.group["params"][0]
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter).as_subclass(_Sentinel)
        parameter.grad.optimizers = []
    return parameter.grad


class SparseOptimizer(OptimizerWithRemoteState):
    """Has a parameter group for each trained table, with its "name" and its optimizer's settings.

    A change to a group holds from the next update, fused or stepped. `step` applies the pending
    gradients of `fused=False` modules and drops them; in a synchronous job every rank calls it.
    """

    def __init__(self, model: nn.Module | list[nn.Module]) -> None:
        self._remote = _trained(model)
        self._stepped = [module for module in self._remote if not module.fused]
        self.tables: list[BoundTable] = list(
            dict.fromkeys(table for module in self._remote for table in module._trained_tables())
        )
        if not self.tables:
            raise InvalidInput("the model has no rowbank table to train")
        for table in self.tables:
            sentinel = _sentinel(table)
            sentinel.optimizers = [weakref.ref(self), *(r for r in sentinel.optimizers if r())]
            table.group.pop("initial_lr", None)  # Or a new scheduler would start from an old one's.
        defaults = {
            name: value
            for name, value in self.tables[0].optimizer().settings().items()
            if all(name in table.group for table in self.tables)
        }
        super().__init__([table.group for table in self.tables], defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not any(param_group is table.group for table in self.tables):
            raise InvalidInput(
                "a SparseOptimizer trains only rowbank tables; give other parameters to an"
                " optimizer of torch's"
            )
        super().add_param_group(param_group)

    def _unscale(self, factor: float) -> bool:
        """Unscale the gradients, and return whether every rank's are finite."""
        _require_stepped(self._remote, "a GradScaler", ", before its gradient can be unscaled")
        for module in self._stepped:  # The scaler may skip the first steps.
            module._unapplied.settle()
        for trainer, modules in _by_trainer(self._remote).items():
            trainer.unscale(modules, factor)
            if trainer.inspect(modules).non_finite:
                _drop_overflow(self._remote)
                return False
        return True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for module in self._stepped:
            module._unapplied.settle()
        try:
            if not any(module.pending.overflowed for module in self._stepped):
                for trainer, modules in _by_trainer(self._stepped).items():
                    trainer.step(modules)
        finally:
            self.zero_grad()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for module in self._stepped:
            module._drop_gradients()


def clip_grad_norm_(model: nn.Module | list[nn.Module], max_norm: float) -> torch.Tensor:
    """Clip a model's dense and pending sparse gradients by their joint 2-norm, and return that.

    The sparse part is the sum over all ranks, so in a synchronous job every rank calls this.
    A norm that is not finite raises, unless a GradScaler has unscaled the sparse gradients.
    """
    max_norm = max_norm if max_norm == math.inf else number(max_norm, "max_norm", 0)
    modules = _trained(model)
    _require_stepped(modules, "clipping by norm", "; it can clip element-wise, with max_gradient")
    root = model if isinstance(model, nn.Module) else nn.ModuleList(model)
    dense = [parameter.grad for parameter in root.parameters() if parameter.grad is not None]
    device = dense[0].device if dense else torch.device("cpu")
    overflowed = any(module.pending.overflowed for module in modules)
    scaled = overflowed or any(module.pending.scaled for module in modules)
    squared = math.inf if overflowed else _squared_norm(dense, device)
    for trainer, own in () if overflowed else _by_trainer(modules).items():
        outcome = trainer.inspect(own)
        if outcome.non_finite and not scaled:
            raise non_finite(outcome)
        squared += outcome.squared_norm
    total = math.sqrt(squared)
    if math.isfinite(total):
        factor = min(max_norm / (total + 1e-6), 1.0)
        for trainer, own in _by_trainer(modules).items():
            trainer.clip(own, factor)
    elif scaled:
        factor = 0.0
        _drop_overflow(modules)
    else:
        raise NonFiniteGradient(f"the dense gradients' norm is {total}; no row changed")
    for gradient in dense:
        gradient.detach().mul_(factor)
    return torch.tensor(total, device=device)


def _squared_norm(gradients: list[torch.Tensor], device: torch.device) -> float:
    spread = [g for g in gradients if dtensors.is_dtensor(g)]
    plain = [g for g in gradients if not dtensors.is_dtensor(g)]
    values = [g.coalesce().values() if g.is_sparse else g for g in plain]
    norms = [torch.linalg.vector_norm(v.detach().float()).to(device) for v in values]
    squared = float(torch.stack(norms).cpu().double().square().sum()) if norms else 0.0
    return squared + dtensors.squared_norm(spread)
