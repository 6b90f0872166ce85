"""The optimizers' formulas (docs/optimizers.md), each for one row.

A formula updates FP32 weights at `w[at:]` and state at `s[state:]` from the summed gradient `g`,
which it may overwrite. `h` is the segment's KERNEL_HYPER record.
"""

from typing import Any

import numpy as np

from ..layout import Rule
from .jit import inline
from .simd import LANES, copysign, load, magnitude, splat, sqrt, store, total, where_above

_ONE = np.float32(1)


def _set_of(*rules: Rule) -> int:
    """A set of rules as one bit for each, which compiled code can test."""
    return sum(1 << rule for rule in rules)


_ADAMS = _set_of(Rule.ADAM, Rule.PARTIAL_ROWWISE_ADAM, Rule.LAMB, Rule.PARTIAL_ROWWISE_LAMB)
_RMSPROPS = _set_of(Rule.RMSPROP, Rule.RMSPROP_MOMENTUM, Rule.RMSPROP_CENTERED)
# Their formulas get a gradient to which `l2` times the weights has been added.
_TAKES_L2_FIRST = _set_of(Rule.SGD, Rule.ADAGRAD, Rule.ADAM, Rule.MOMENTUM, Rule.AMSGRAD)
_TAKES_L2_FIRST |= _RMSPROPS


@inline
def _padded(words: int) -> int:
    return (words + 3) & ~3


@inline
def sum_of_squares(buffer: Any, at: int, dim: int) -> Any:
    sums = splat(0.0)
    for c in range(0, dim, LANES):
        x = load(buffer, at + c, dim - c)
        sums = sums + x * x
    return total(sums)


@inline
def _blend(w: Any, at: int, keep: Any, g: Any, rate: Any, dim: int) -> None:
    """w = keep * w - rate * g"""
    for c in range(0, dim, LANES):
        n = dim - c
        store(w, at + c, n, keep * load(w, at + c, n) - rate * load(g, c, n))


@inline
def _add_l2(w: Any, at: int, g: Any, dim: int, h: Any) -> None:
    if h["l2"] > 0:
        for c in range(0, dim, LANES):
            n = dim - c
            store(g, c, n, load(g, c, n) + h["l2"] * load(w, at + c, n))


@inline
def _momentum(w: Any, at: int, s: Any, state: int, g: Any, dim: int, h: Any) -> None:
    if h["beta1"] > 0:
        for c in range(0, dim, LANES):
            n = dim - c
            grad = load(g, c, n)
            m = h["beta1"] * load(s, state + c, n) + h["rest2"] * grad
            store(s, state + c, n, m)
            store(g, c, n, where_above(h["eta"], 0.0, grad + h["beta1"] * m, m))
    _blend(w, at, _ONE, g, h["lr"], dim)


@inline
def _adagrad(w: Any, at: int, s: Any, state: int, g: Any, dim: int, h: Any) -> None:
    if h["l1"] > 0:
        for c in range(0, dim, LANES):
            sums = load(s, state + c, dim - c)
            store(s, state + c, dim - c, where_above(sums, 0.0, sums, h["l1"]))
    for c in range(0, dim, LANES):
        n = dim - c
        grad = load(g, c, n)
        sums = load(s, state + c, n) + grad * grad
        store(s, state + c, n, sums)
        store(w, at + c, n, load(w, at + c, n) - h["lr"] * grad / (sqrt(sums) + h["eps"]))


@inline
def _rowwise_adagrad(w: Any, at: int, s: Any, state: int, g: Any, dim: int, h: Any) -> None:
    sums = splat(0.0)
    for c in range(0, dim, LANES):
        grad = load(g, c, dim - c) + h["l2"] * load(w, at + c, dim - c)
        sums = sums + grad * grad
    if not s[state] > 0:
        s[state] = h["l1"]
    s[state] += total(sums) / np.float32(dim)
    rate = h["lr"] / (np.sqrt(s[state]) + h["eps"])
    _blend(w, at, _ONE - rate * h["l2"] - h["lr"] * h["decay"], g, rate, dim)
    if h["max_norm"] > 0:
        norm = np.sqrt(sum_of_squares(w, at, dim))
        if norm > h["max_norm"]:
            _blend(w, at, h["max_norm"] / norm, g, np.float32(0), dim)


@inline
def _adam(
    w: Any, at: int, s: Any, state: int, g: Any, dim: int, h: Any, rowwise: bool, trust: bool
) -> None:
    second = state + _padded(dim)
    v = splat(0.0)
    if rowwise:
        s[second] = h["beta2"] * s[second] + h["rest2"] * (
            sum_of_squares(g, 0, dim) / np.float32(dim)
        )
        v = splat(s[second])
    for c in range(0, dim, LANES):
        n = dim - c
        grad = load(g, c, n)
        m = h["beta1"] * load(s, state + c, n) + h["rest1"] * grad
        store(s, state + c, n, m)
        if not rowwise:
            v = h["beta2"] * load(s, second + c, n) + h["rest2"] * grad * grad
            store(s, second + c, n, v)
        direction = m * h["unbias1"] / (sqrt(v * h["unbias2"]) + h["eps"])
        store(g, c, n, direction + h["decay"] * load(w, at + c, n))
    rate = h["lr"]
    if trust:
        w_norm, u_norm = np.sqrt(sum_of_squares(w, at, dim)), np.sqrt(sum_of_squares(g, 0, dim))
        if w_norm > 0 and u_norm > 0:
            rate *= w_norm / u_norm
    _blend(w, at, _ONE, g, rate, dim)


@inline
def _amsgrad(w: Any, at: int, s: Any, state: int, g: Any, dim: int, h: Any) -> None:
    second, third = state + _padded(dim), state + 2 * _padded(dim)
    for c in range(0, dim, LANES):
        n = dim - c
        grad, row, peak = load(g, c, n), load(w, at + c, n), load(s, third + c, n)
        m = h["beta1"] * load(s, state + c, n) + h["rest1"] * grad
        v = h["beta2"] * load(s, second + c, n) + h["rest2"] * grad * grad
        peak = where_above(peak, v, peak, v)
        store(s, state + c, n, m)
        store(s, second + c, n, v)
        store(s, third + c, n, peak)
        direction = m * h["unbias1"] / (sqrt(peak * h["unbias2"]) + h["eps"])
        store(w, at + c, n, row - h["lr"] * (direction + h["decay"] * row))


@inline
def _rmsprop(
    w: Any, at: int, s: Any, state: int, g: Any, dim: int, h: Any, buffered: bool, centered: bool
) -> None:
    second, third = state + _padded(dim), state + 2 * _padded(dim)
    for c in range(0, dim, LANES):
        n = dim - c
        grad = load(g, c, n)
        v = h["beta2"] * load(s, state + c, n) + h["rest2"] * grad * grad
        store(s, state + c, n, v)
        if centered:
            mean = load(s, third + c, n)
            mean = mean + h["rest2"] * (grad - mean)
            store(s, third + c, n, mean)
            v = v - mean * mean
            v = where_above(0.0, v, 0.0, v)  # Rounding can take a variance below zero.
        direction = grad / (sqrt(v) + h["eps"])
        if buffered and h["beta1"] > 0:
            direction = h["beta1"] * load(s, second + c, n) + direction
            store(s, second + c, n, direction)
        store(w, at + c, n, load(w, at + c, n) - h["lr"] * direction)


@inline
def _lars(w: Any, at: int, s: Any, state: int, g: Any, dim: int, h: Any) -> None:
    w_norm = np.sqrt(sum_of_squares(w, at, dim))
    divisor = np.sqrt(sum_of_squares(g, 0, dim)) + h["l2"] * w_norm
    rate = h["lr"]
    if w_norm > 0 and divisor > 0:
        rate *= h["eta"] * w_norm / divisor
    for c in range(0, dim, LANES):
        n = dim - c
        row = load(w, at + c, n)
        m = h["beta1"] * load(s, state + c, n) + rate * (load(g, c, n) + h["l2"] * row)
        store(s, state + c, n, m)
        store(w, at + c, n, row - m)


@inline
def _ftrl(w: Any, at: int, s: Any, state: int, g: Any, dim: int, h: Any) -> None:
    if h["lr"] == 0:
        return
    second = state + _padded(dim)
    for c in range(0, dim, LANES):
        n = dim - c
        grad, before = load(g, c, n), load(s, second + c, n)
        after = before + grad * grad
        root = sqrt(after)
        # sqrt(after) - sqrt(before), without the cancellation.
        growth = where_above(root, 0.0, grad * grad / (root + sqrt(before)), 0.0)
        z = load(s, state + c, n) + grad - load(w, at + c, n) * growth / h["lr"]
        q = (h["beta1"] + root) / h["lr"] + h["l2"]
        row = where_above(magnitude(z), h["l1"], (copysign(h["l1"], z) - z) / q, 0.0)
        store(s, state + c, n, z)
        store(s, second + c, n, after)
        store(w, at + c, n, where_above(q, 0.0, row, 0.0))


@inline
def apply_rule(rule: int, w: Any, at: int, s: Any, state: int, g: Any, dim: int, h: Any) -> None:
    if _TAKES_L2_FIRST >> rule & 1:
        _add_l2(w, at, g, dim, h)
    if rule == Rule.ROWWISE_ADAGRAD.value:
        _rowwise_adagrad(w, at, s, state, g, dim, h)
    elif rule == Rule.SGD.value:
        _blend(w, at, _ONE, g, h["lr"], dim)
    elif rule == Rule.ADAGRAD.value:
        _adagrad(w, at, s, state, g, dim, h)
    elif rule == Rule.LARS.value:
        _lars(w, at, s, state, g, dim, h)
    elif rule == Rule.FTRL.value:
        _ftrl(w, at, s, state, g, dim, h)
    elif rule == Rule.MOMENTUM.value:
        _momentum(w, at, s, state, g, dim, h)
    elif rule == Rule.AMSGRAD.value:
        _amsgrad(w, at, s, state, g, dim, h)
    elif _RMSPROPS >> rule & 1:
        centered = rule == Rule.RMSPROP_CENTERED.value
        _rmsprop(w, at, s, state, g, dim, h, rule != Rule.RMSPROP.value, centered)
    elif _ADAMS >> rule & 1:
        both = rule == Rule.PARTIAL_ROWWISE_LAMB.value
        rowwise = both or rule == Rule.PARTIAL_ROWWISE_ADAM.value
        _adam(w, at, s, state, g, dim, h, rowwise, both or rule == Rule.LAMB.value)
    else:
        raise NotImplementedError("the CPU kernels have no formula for this rule")
