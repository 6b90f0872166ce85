"""A step's hyper-parameters: checked as they arrive, and completed for the kernels."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.jit import I64, kernel, reads, writes
from rowbank_kernels.interface import KERNEL_HYPER
from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.arrays import HYPER_NAMES, WIRE_HYPER
from rowbank_proto.errors import InvalidInput

from ..tiers.entries import Cells
from .catalog import ShardCatalog

F64 = Annotated[NDArray[np.float64], reads(np.float64)]
WireHypers = Annotated[NDArray[np.void], reads(WIRE_HYPER)]
OutHypers = Annotated[NDArray[np.void], writes(KERNEL_HYPER)]

_COUNT = len(HYPER_NAMES)
_EPS, _BETA1, _BETA2, _ETA = map(HYPER_NAMES.index, ("eps", "beta1", "beta2", "eta"))
# The rules for which a beta is the weight of a running mean, and so must be below 1.
_BETA1_AVERAGES, _BETA2_AVERAGES = (
    np.array([not means.isdisjoint(STATE[rule].vectors) for rule in Rule])
    for means in ({"exp_avg"}, {"exp_avg", "square_avg"})
)


def check_hyper(catalog: ShardCatalog, numbers: NDArray[np.int64], hyper: NDArray[np.void]) -> None:
    if len(hyper) != len(numbers):
        raise InvalidInput(f"{len(hyper)} sets of hyper-parameters came for {len(numbers)} cells")
    values = hyper.view(np.float64)
    if (at := _first_wrong(catalog.cells, numbers.copy(), values)) >= 0:
        table, name = catalog.owners[numbers[at // _COUNT]].name, HYPER_NAMES[at % _COUNT]
        raise InvalidInput(f"table {table!r} cannot use {name}={values[at]}")


@kernel
def _first_wrong(cells: Cells, numbers: I64, values: F64) -> int:
    for at in range(len(values)):
        value, name, rule = values[at], at % _COUNT, cells[numbers[at // _COUNT]]["rule"]
        if name == _ETA and rule == Rule.ADAM.value and value == -1:
            continue  # This is how Adam asks for SparseAdam's eps.
        averages = (name == _BETA1 and _BETA1_AVERAGES[rule]) or (
            name == _BETA2 and _BETA2_AVERAGES[rule]
        )
        if not (1e-37 if name == _EPS else 0.0) <= value < (1.0 if averages else 1e38):
            return at
    return -1


def kernel_hyper(
    given: NDArray[np.void], steps: NDArray[np.int64], rules: NDArray[np.int64]
) -> NDArray[np.void]:
    """Work out what depends on the optimizer's step, which is 1 at first, for each cell."""
    derived = np.empty(len(given), KERNEL_HYPER)
    _derive(given, steps, rules.copy(), derived)
    return derived


@kernel
def _derive(given: WireHypers, steps: I64, rules: I64, derived: OutHypers) -> None:
    for at in range(len(given)):
        h, out, step, rule = given[at], derived[at], np.float64(steps[at]), rules[at]
        out["lr"], out["eps"], out["beta1"], out["beta2"] = (
            h["lr"],
            h["eps"],
            h["beta1"],
            h["beta2"],
        )
        out["l2"], out["decay"], out["l1"], out["eta"] = h["l2"], h["decay"], h["l1"], h["eta"]
        out["max_norm"] = h["max_norm"]
        beta1, beta2 = h["beta1"] * (h["beta1"] < 1), h["beta2"] * (h["beta2"] < 1)
        out["rest1"], out["rest2"] = 1 - beta1, 1 - beta2
        out["unbias1"], out["unbias2"] = 1 / (1 - beta1**step), 1 / (1 - beta2**step)
        if h["eta"] < 0:  # SparseAdam's formula is Adam's, with a larger eps at first.
            out["eps"] = h["eps"] / np.sqrt(1 - beta2**step)
        if rule in (Rule.ADAGRAD.value, Rule.ROWWISE_ADAGRAD.value):  # Their eta decays the rate.
            out["lr"] = h["lr"] / (1 + (step - 1) * h["eta"])
        if rule == Rule.MOMENTUM.value:  # Its beta2 is dampening, which spares step 1.
            out["rest2"] = 1 - h["beta2"] * (step > 1)
