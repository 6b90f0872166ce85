"""Checks on the values that users pass in."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.errors import InvalidInput

ROW_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # In the order of RowType.
TYPE_NAMES = ("fp32", "fp16", "bf16")


def integer(value: Any, what: str, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidInput(f"{what} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        bounds = f"at least {low}" if int(value) < low else f"at most {high}"
        raise InvalidInput(f"{what} must be {bounds}, not {value}")
    return int(value)


def number(value: Any, what: str, low: float = -math.inf, positive: bool = False) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InvalidInput(f"{what} must be a finite number, not {value!r}")
    if float(value) < low or (positive and float(value) <= 0):
        raise InvalidInput(
            f"{what} must be {'above 0' if positive else f'at least {low}'}, not {value}"
        )
    return float(value)


def one_of(value: Any, what: str, *choices: Any) -> int:
    """Check that the value is one of the choices, and return its place among them."""
    if value not in choices:
        raise InvalidInput(f"{what} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return choices.index(value)


def type_name(dtype: Any, *others: str) -> str:
    """One of TYPE_NAMES, or of the others, for a `dtype` given by that name or as torch's."""
    name = TYPE_NAMES[ROW_TYPES.index(dtype)] if dtype in ROW_TYPES else dtype
    one_of(name, "dtype", *TYPE_NAMES, *others)
    return str(name)


def row_type_of(dtype: Any) -> int:
    return TYPE_NAMES.index(type_name(dtype))


def names_in(names: Any, what: str) -> list[str]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        names = list(names)
        if all(isinstance(name, str) for name in names):
            return names
    raise InvalidInput(f"{what} must be a list of names, not {names!r}")


def check_cluster(cluster: Any) -> None:
    if not hasattr(cluster, "_trainer"):
        raise InvalidInput(f"expected a cluster, from rb.connect, not {type(cluster).__name__}")


def integer_array(values: Any, what: str) -> NDArray[np.int64]:
    """Contiguous int64 on the host, possibly shared. Unsigned ids keep their bits."""
    if type(values) is torch.Tensor and values.dtype is torch.int64 and values.is_cpu:
        return np.asarray(values.numpy(), order="C")  # The usual case, in few calls into torch.
    if isinstance(values, torch.Tensor):
        if not values.numel():
            return np.empty(values.shape, np.int64)
        if values.is_floating_point() or values.is_complex() or values.is_meta:
            raise InvalidInput(f"{what} must be integers, not {values.dtype} on {values.device}")
        values = values.cpu().numpy()
    try:
        array = np.asarray(values)
        if array.dtype.kind in "fO" and not isinstance(values, np.ndarray):
            # NumPy turns a list that mixes small ids with ones from 2**63 into floats.
            exact = np.array(values, object)
            flat = [v.item() if getattr(v, "ndim", None) == 0 else v for v in exact.flat]
            if all(isinstance(v, int) and -(2**63) <= v < 2**64 for v in flat):
                array = np.array([v % 2**64 for v in flat], np.uint64).reshape(exact.shape)
    except ValueError as error:
        raise InvalidInput(f"{what} must be an array of integers: {error}") from None
    if array.dtype.kind not in "iu" and array.size:
        raise InvalidInput(f"{what} must be 64-bit integers, not {array.dtype}")
    return array.astype(np.int64, order="C", copy=False)


def float_array(values: Any, what: str) -> NDArray[np.float32]:
    """Contiguous float32 on the host, possibly shared."""
    try:
        tensor = (
            values if isinstance(values, torch.Tensor) else torch.as_tensor(values, device="cpu")
        )
        return tensor.detach().to("cpu", torch.float32).contiguous().numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        on_device = isinstance(values, torch.Tensor) and not (values.is_cpu or values.is_meta)
        if on_device and isinstance(error, RuntimeError):  # It is the device that has failed.
            raise
        raise InvalidInput(f"{what} must be numbers: {error}") from None
