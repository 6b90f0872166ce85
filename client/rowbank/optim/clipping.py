"""Clipping a model's dense and sparse gradients together."""

import math

import torch
from torch import nn

from rowbank_proto.errors import InvalidInput, NonFiniteGradient

from ..exchange.trainer import non_finite
from ..modules.base import modules_of, tables_in
from ..parameters import is_remote
from ..parameters.gradient import drop_overflow, inspect
from ..parameters.table import Stepper
from ..utils import dtensors
from ..utils.checks import number


def clip_grad_norm_(model: nn.Module | list[nn.Module], max_norm: float) -> torch.Tensor:
    """Clip a model's dense and pending sparse gradients by their joint 2-norm, and return that.

    The sparse part is the sum over all ranks, so in a synchronous job every rank calls this.
    Unlike in torch, a norm that is not finite raises, unless a GradScaler has unscaled the tables.
    """
    max_norm = max_norm if max_norm == math.inf else number(max_norm, "max_norm", 0)
    tables = [table for table in tables_in(model) if table.is_trainable()]
    for table in tables:
        if table.stepper is Stepper.BACKWARD:
            raise InvalidInput(
                f"clipping by norm needs fused=False: table {table.name!r} is updated during"
                " backward; it can clip element-wise, with max_gradient"
            )
    parameters = (p for p in modules_of(model).parameters() if not is_remote(p))
    dense = [parameter.grad for parameter in parameters if parameter.grad is not None]
    device = dense[0].device if dense else torch.device("cpu")
    overflowed = any(table.has_overflowed for table in tables)
    scaled = overflowed or any(table.is_scaled for table in tables)
    squared = math.inf if overflowed else _squared_norm(dense, device)
    for trainer in () if overflowed else dict.fromkeys(table.trainer for table in tables):
        outcome, names = inspect(trainer), {t.name for t in tables if t.trainer is trainer}
        if (wrong := [name for name in outcome.non_finite if name in names]) and not scaled:
            raise non_finite(wrong)
        squared += sum(outcome.squared_norms.get(name, 0.0) for name in sorted(names))
    total = math.sqrt(squared)
    if math.isfinite(total):
        factor = min(max_norm / (total + 1e-6), 1.0)
        for table in tables:
            table.trainer.scale(table, clip=factor)
    elif scaled:
        factor = 0.0
        drop_overflow(tables)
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
