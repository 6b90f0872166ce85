"""The settings that move idle rows, and the form in which their changes are stored.

That form is a format (docs/formats.md). This file loads no compiler, since any trainer needs it.

A history is a list of `SETTING_CHANGE`s in the order of their steps, each of which holds from its
step on. A row's value is what the optimizer makes of its record with a gradient of zero, in each
later step that has `moves_idle_rows`. An id without a row starts from its initial value and no
state.
"""

import math
from collections.abc import Mapping
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from ..layout import Rule

# A change's `field` is a place in this list, or one of the two numbers below. Each is 0 at first.
IDLE_SETTINGS = (
    *("moves_idle_rows", "optimizer_start", "lr", "eps", "beta1", "beta2"),
    *("momentum", "dampening", "nesterov", "alpha", "l2", "decay"),
)
# The ids from this one on, whose unsigned bits are the value, have their initial rows before that
# step. A SCALE that follows multiplies those rows.
FIRST_ID, SCALE = 100, 101
SETTING_CHANGE = np.dtype([("step", "<u4"), ("field", "<u4"), ("value", "<f8")])

MAX_MOVING_STEPS = 1 << 26  # In one history. A shard keeps about 60 bytes for each.
_SLOWEST_RATIO, _WIDEST_SPREAD = 0.999, 2.0


class IdleRows(Enum):
    STAY = auto()
    CATCH_UP = auto()  # A formula gives their values at any later step.
    STEP = auto()  # There is no such formula, so each step must update them all.


def idle_rows_under(rule: int, settings: Mapping[str, float]) -> IdleRows:
    """What becomes of idle rows in a step with these hyper-parameters."""
    if not settings["moves_idle_rows"]:
        return IdleRows.STAY
    if rule in (Rule.SGD, Rule.MOMENTUM):
        return IdleRows.CATCH_UP
    if settings["l2"]:  # It is a gradient, which an adaptive rule divides by the row's own state.
        return IdleRows.STEP
    if rule in (Rule.RMSPROP, Rule.RMSPROP_MOMENTUM, Rule.RMSPROP_CENTERED):
        return IdleRows.CATCH_UP
    if rule not in (Rule.ADAM, Rule.AMSGRAD):
        return IdleRows.STAY
    beta1, root = settings["beta1"], 1.0 if rule == Rule.AMSGRAD else math.sqrt(settings["beta2"])
    # Adam's terms must have one sign, and die out before eps has gained much on the second moment.
    fades = beta1 == 0 or (
        beta1 <= _SLOWEST_RATIO * root and math.log(root) >= _WIDEST_SPREAD * math.log(beta1 / root)
    )
    return IdleRows.CATCH_UP if fades and settings["lr"] * settings["decay"] <= 1 else IdleRows.STEP


def are_changes(changes: NDArray[np.void]) -> bool:
    """Whether these could be a part of a history."""
    steps, fields, values = (changes[name] for name in ("step", "field", "value"))
    is_number = (fields < len(IDLE_SETTINGS)) | (fields == SCALE)
    return bool(
        (steps[:1] > 0).all()
        and (steps[1:] >= steps[:-1]).all()
        and ((is_number & np.isfinite(values)) | (fields == FIRST_ID)).all()
    )
