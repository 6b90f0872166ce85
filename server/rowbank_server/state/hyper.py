"""A step's hyper-parameters: checked as they arrive, completed for the kernels, and remembered."""

import functools
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.jit import I64, kernel, reads, writes
from rowbank_kernels.idle.history import SettingsHistory
from rowbank_kernels.idle.settings import IDLE_SETTINGS, MAX_MOVING_STEPS, IdleRows, idle_rows_under
from rowbank_kernels.interface import KERNEL_HYPER
from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.arrays import HYPER_NAMES, WIRE_HYPER
from rowbank_proto.errors import InvalidInput, LimitExceeded, TableNotFound
from rowbank_proto.specs import can_step_every_row

from ..tiers.entries import Cells
from ..tiers.pasts import Pasts
from .catalog import ShardCatalog

F64 = Annotated[NDArray[np.float64], reads(np.float64)]
WireHypers = Annotated[NDArray[np.void], reads(WIRE_HYPER)]
OutHypers = Annotated[NDArray[np.void], writes(KERNEL_HYPER)]

_COUNT = len(HYPER_NAMES)
_RULE, _EPS = map(HYPER_NAMES.index, ("rule", "eps"))
# Each is below this. The weights of running means must be below 1.
_BOUNDS = np.array([1.0 if name in ("beta1", "beta2", "alpha") else 1e38 for name in HYPER_NAMES])
_HAS_BETAS = np.array(["exp_avg" in STATE[rule].vectors for rule in Rule])


def check_hyper(catalog: ShardCatalog, numbers: NDArray[np.int64], hyper: NDArray[np.void]) -> None:
    if len(hyper) != len(numbers):
        raise InvalidInput(f"{len(hyper)} sets of hyper-parameters came for {len(numbers)} cells")
    values = hyper.view(np.float64)
    if (at := _first_wrong(catalog.cells, numbers.copy(), values)) >= 0:
        table, name = catalog.owners[numbers[at // _COUNT]].name, HYPER_NAMES[at % _COUNT]
        if name == "rule":  # The client has yet to learn of a reset.
            raise TableNotFound(f"table {table!r} has been given another optimizer")
        raise InvalidInput(f"table {table!r} cannot use {name}={values[at]}")
    for at in np.flatnonzero(hyper["moves_idle_rows"]).tolist():
        local, history = catalog.owners[numbers[at]], catalog.pasts[numbers[at]].history
        way = _idle_rows(hyper[at].tobytes())[0]
        if way is IdleRows.STEP and not can_step_every_row(local.table.spec):
            raise InvalidInput(f"the shards cannot step every row of table {local.name!r}")
        if history.step >= MAX_MOVING_STEPS and history.moving_steps >= MAX_MOVING_STEPS:
            raise LimitExceeded(
                f"table {local.name!r} has followed one optimizer for {MAX_MOVING_STEPS} steps,"
                " which is the limit; call reset_optimizer, or go on with SparseAdam"
            )


@kernel
def _first_wrong(cells: Cells, numbers: I64, values: F64) -> int:
    for at in range(len(values)):
        value, name = values[at], at % _COUNT
        if name == _RULE and value != cells[numbers[at // _COUNT]]["rule"]:
            return at
        if not (1e-37 if name == _EPS else 0.0) <= value < _BOUNDS[name]:
            return at
    return -1


@functools.lru_cache(256)
def _idle_rows(hyper: bytes) -> tuple[IdleRows, dict[str, float]]:
    settings = dict(zip(HYPER_NAMES, np.frombuffer(hyper).tolist()))
    return idle_rows_under(int(settings["rule"]), settings), settings


def record_step(pasts: Pasts, numbers: NDArray[np.int64], hyper: NDArray[np.void]) -> list[int]:
    """Add the step that these cells have just taken to their histories.

    Returns the places of the cells whose every row it must update.
    """
    cells, stepped, later = pasts.cells, [], dict[Any, SettingsHistory]()
    for at in np.flatnonzero(cells["drifts"][numbers] + hyper["moves_idle_rows"]).tolist():
        number, values = int(numbers[at]), hyper[at].tobytes()
        (way, settings), history = _idle_rows(values), pasts[number].history
        step, start = int(cells["step"][number]), int(cells["optimizer_start"][number])
        if (key := (history, values, step, start)) not in later:
            settings = settings | {"optimizer_start": start}
            own = [settings[name] if way is IdleRows.CATCH_UP else 0.0 for name in IDLE_SETTINGS]
            later[key] = history.after(step, own)
        pasts.extend(number, later[key])
        stepped += [at] * (way is IdleRows.STEP)
    return stepped


def kernel_hyper(given: NDArray[np.void], steps: NDArray[np.int64]) -> NDArray[np.void]:
    """Work out what depends on the optimizer's step, which is 1 at first, for each cell."""
    derived = np.empty(len(given), KERNEL_HYPER)
    _derive(given, steps, derived)
    return derived


@kernel
def _derive(given: WireHypers, steps: I64, derived: OutHypers) -> None:
    """A rule's kernel reads few settings, so several share each of its fields."""
    for at in range(len(given)):
        h, out, step = given[at], derived[at], np.float64(max(steps[at], 1))
        rule, beta1, beta2 = h["rule"], h["beta1"], h["beta2"]
        out["lr"], out["eps"] = h["lr"] / (1 + (step - 1) * h["lr_decay"]), h["eps"]
        out["l2"], out["decay"], out["max_norm"] = h["l2"], h["decay"], h["max_norm"]
        out["l1"] = h["l1"] if rule == Rule.FTRL.value else h["initial_sum"]
        out["eta"] = h["eta"] if rule == Rule.LARS.value else h["nesterov"]
        out["unbias1"], out["unbias2"] = 1 / (1 - beta1**step), 1 / (1 - beta2**step)
        if h["sparse_adam"]:  # Its formula is Adam's, with a larger eps at first.
            out["eps"] = h["eps"] / np.sqrt(1 - beta2**step)
        if not _HAS_BETAS[int(rule)]:
            beta1, beta2 = h["beta"] if rule == Rule.FTRL.value else h["momentum"], h["alpha"]
        out["beta1"], out["beta2"], out["rest1"], out["rest2"] = beta1, beta2, 1 - beta1, 1 - beta2
        if rule == Rule.MOMENTUM.value:  # Dampening spares the first step.
            out["rest2"] = 1 - h["dampening"] * (step > 1)
