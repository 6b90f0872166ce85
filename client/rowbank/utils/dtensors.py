"""Tensors that are spread over the ranks of a job: the `DTensor`s that FSDP2 makes.

Every rank must call the functions that communicate, in the same order.
"""

import sys
from typing import Any

import torch


def _dtensors() -> Any:
    """Torch's DTensor module, if loaded. It is slow to import, and no DTensor exists without it."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(_dtensors(), "DTensor", ()))


def is_partial_copy(value: Any) -> bool:
    """Whether this is a DTensor of which this process has only a part."""
    return is_dtensor(value) and (
        value.to_local().shape != value.shape or any(p.is_partial() for p in value.placements)
    )


def gathered(value: Any) -> Any:
    """A DTensor as a whole plain tensor on the host, and anything else as it is. Communicates."""
    return value.detach().full_tensor().cpu() if is_dtensor(value) else value


def placed_like(value: Any, target: Any) -> Any:
    """A whole tensor, spread over the ranks as `target` is. Communicates.

    One of another shape, such as an optimizer's statistic for each row, is replicated.
    """
    if not isinstance(value, torch.Tensor) or is_partial_copy(value):
        return value
    whole = value.detach().to_local() if is_dtensor(value) else value  # type: ignore[attr-defined]
    if not is_dtensor(target):
        return whole
    placements = target.placements if whole.shape == target.shape else None
    return _dtensors().distribute_tensor(whole.detach().clone(), target.device_mesh, placements)


def squared_norm(tensors: list[Any]) -> float:
    """The joint squared norm of DTensors. Communicates once for each way they are spread."""
    module = _dtensors()
    norms: dict[tuple[Any, tuple[Any, ...]], list[torch.Tensor]] = {}
    for tensor in tensors:
        # Terms of a sum must be added before they are squared.
        summed = [module.Replicate() if p.is_partial() else p for p in tensor.placements]
        local = tensor.detach().redistribute(placements=summed).to_local()
        spread = tuple(p if p.is_replicate() else module.Partial() for p in summed)
        norm = torch.linalg.vector_norm(local.float())
        norms.setdefault((tensor.device_mesh, spread), []).append(norm)
    total = 0.0
    for (mesh, spread), own in norms.items():
        part = torch.stack(own).double().square().sum()
        total += float(module.DTensor.from_local(part, mesh, spread).full_tensor())
    return total
