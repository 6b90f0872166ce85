"""Learning from the stack what torch is doing, where it has no hook that would tell."""

import sys
from typing import Any

import torch

_GRADIENT_USERS = ("torch.optim.", "torch.amp.", "torch.nn.utils.")


def calling_frame(*codes: Any) -> Any:
    """The nearest frame on the stack that runs one of these functions, if there is one."""
    frame: Any = sys._getframe(1)
    while frame and not any(frame.f_code is code for code in codes):
        frame = frame.f_back
    return frame


def in_strict_export() -> bool:
    """A strict export never runs `forward`, so it is refused as it lists the parameters."""
    frame = calling_frame(torch.export.export.__code__)
    return bool(frame and frame.f_locals.get("strict"))


def in_torch_optimizer() -> bool:
    """Whether one of torch's optimizers, scalers or clipping functions is the caller."""
    frame: Any = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith(_GRADIENT_USERS):
        frame = frame.f_back
    return frame is not None
