"""Driving the tables' updates as torch drives dense ones."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rowbank_proto.errors import InvalidInput, NonFiniteGradient

from ..checks import number
from ..exchange.trainer import Pending, Trainer, non_finite
from ..modules.base import RemoteModule, remote_modules
from ..state.optimizer import OptimizerWithRemoteState
from ..tables.bound import BoundTable


def _pending_by_trainer(modules: list[RemoteModule]) -> dict[Trainer, list[Pending]]:
    found: dict[Trainer, list[Pending]] = {}
    for module in modules:
        found.setdefault(module._trainer, []).append(module.pending)
    return found


def _trained(model: Any) -> list[RemoteModule]:
    return [module for module in remote_modules(model) if module._trained_tables()]


class _Sentinel(torch.Tensor):
    """The gradient that a GradScaler finds in a SparseOptimizer. Unscaling it calls `unscale`."""

    unscale: Callable[[float], bool]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            gradients, found_inf, inverse_scale = args
            if not gradients[0].unscale(float(inverse_scale)):
                found_inf.fill_(1)
            return None
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


class SparseOptimizer(OptimizerWithRemoteState):
    """Has a parameter group for each trained table, with its "name" and its optimizer's settings.

    A change to a group holds from the next update, fused or stepped. `step` applies the pending
    gradients of `fused=False` modules and drops them; in a synchronous job every rank calls it.
    """

    def __init__(self, model: nn.Module | list[nn.Module]) -> None:
        self._modules = _trained(model)
        self._stepped = [module for module in self._modules if not module.fused]
        self.tables: list[BoundTable] = list(
            dict.fromkeys(table for module in self._modules for table in module._trained_tables())
        )
        if not self.tables:
            raise InvalidInput("the model has no rowbank table to train")
        for table in self.tables:
            if "params" not in table.group:
                table.group.update(params=[nn.Parameter(torch.zeros(()))], name=table.name)
        defaults = {
            name: value
            for name, value in self.tables[0].optimizer().settings().items()
            if all(name in table.group for table in self.tables)
        }
        super().__init__([table.group for table in self.tables], defaults)
        self._arm()

    def _arm(self) -> None:
        sentinel = torch.ones(()).as_subclass(_Sentinel)
        sentinel.unscale = self._unscale
        for table in self.tables:
            table.group["params"][0].grad = None
        self.tables[0].group["params"][0].grad = sentinel

    def _unscale(self, factor: float) -> bool:
        """Whether every rank's gradients are finite."""
        if fused := [module for module in self._modules if module.fused]:
            raise InvalidInput(
                f"a GradScaler needs fused=False: table {fused[0]._tables[0].name!r} is updated"
                " during backward, before its gradient can be unscaled"
            )
        finite = True
        for trainer, pendings in _pending_by_trainer(self._stepped).items():
            for pending in pendings:
                pending.unscale, pending.scaled = pending.unscale * factor, True
            finite &= not trainer.inspect(pendings).non_finite
        return finite

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            for trainer, pendings in _pending_by_trainer(self._stepped).items():
                trainer.step(pendings)
        finally:
            self.zero_grad()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for module in self._stepped:
            module._drop_gradients()


def clip_grad_norm_(
    model: nn.Module, max_norm: float, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """Clip a model's dense and pending sparse gradients by their joint 2-norm, and return that.

    The sparse part is the sum over all ranks, so in a synchronous job every rank calls this.
    """
    max_norm = max_norm if max_norm == math.inf else number(max_norm, "max_norm", 0)
    modules = _trained(model)
    if fused := [module for module in modules if module.fused]:
        raise InvalidInput(
            f"clipping by norm needs fused=False: table {fused[0]._tables[0].name!r} is updated"
            " during backward. Fused modules can clip element-wise, with max_gradient"
        )
    dense = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    squares = [(g.coalesce().values() if g.is_sparse else g) for g in dense]
    device = dense[0].device if dense else torch.device("cpu")
    norms = [torch.linalg.vector_norm(g.float()).to(device) for g in squares]
    squared = float(torch.stack(norms).double().square().sum()) if norms else 0.0
    by_trainer = _pending_by_trainer(modules)
    for trainer, pendings in by_trainer.items():
        outcome = trainer.inspect(pendings)
        if outcome.non_finite and not any(pending.scaled for pending in pendings):
            raise non_finite(outcome)
        squared += outcome.squared_norm * max(pending.clip for pending in pendings) ** 2
    total = math.sqrt(squared)
    if math.isfinite(total):
        factor = min(max_norm / (total + 1e-6), 1.0)
    elif error_if_nonfinite or not any(p.scaled for ps in by_trainer.values() for p in ps):
        raise NonFiniteGradient(f"the gradients' norm is {total}; no row changed")
    else:
        factor = 0.0
    for gradient in dense:
        gradient.mul_(factor)
    for module in modules:
        module.pending.clip *= factor
    return torch.tensor(total, device=device)
