"""The formulas of docs/optimizers.md, on a tile of rows.

Every formula maps `(w, g, a, b, c, s, hyper, dim)` to the new `(w, a, b, c, s)`. `a` to `c` are
the rule's state vectors and `s` its scalar, in the order of `layout.STATE`; those it lacks pass
through. `hyper` points at the segment's `KERNEL_HYPER` record. Columns beyond `dim` come in as
zeros, so they add nothing to a sum, and may go out as anything.

`/` and `tl.sqrt` are approximate on a GPU, hence `div_rn` and `sqrt_rn`.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from ..interface import KERNEL_HYPER
from ..layout import Rule

_NAMES = KERNEL_HYPER.names or ()
HYPER_FIELDS = tl.constexpr(len(_NAMES))
LR = tl.constexpr(_NAMES.index("lr"))
EPS = tl.constexpr(_NAMES.index("eps"))
BETA1 = tl.constexpr(_NAMES.index("beta1"))
BETA2 = tl.constexpr(_NAMES.index("beta2"))
REST1 = tl.constexpr(_NAMES.index("rest1"))
REST2 = tl.constexpr(_NAMES.index("rest2"))
UNBIAS1 = tl.constexpr(_NAMES.index("unbias1"))
UNBIAS2 = tl.constexpr(_NAMES.index("unbias2"))
L2 = tl.constexpr(_NAMES.index("l2"))
DECAY = tl.constexpr(_NAMES.index("decay"))
L1 = tl.constexpr(_NAMES.index("l1"))
ETA = tl.constexpr(_NAMES.index("eta"))
MAX_NORM = tl.constexpr(_NAMES.index("max_norm"))


@triton.jit
def _norm(x: T) -> T:
    return tl.sqrt_rn(tl.sum(x * x, axis=1, keep_dims=True))


@triton.jit
def _mean_square(x: T, dim: T) -> T:
    return tl.div_rn(tl.sum(x * x, axis=1, keep_dims=True), dim.to(tl.float32))


@triton.jit
def _with_l2(w: T, g: T, hyper: T) -> T:
    l2 = tl.load(hyper + L2)
    return tl.where(l2 > 0, g + l2 * w, g)


@triton.jit
def _at_least(x: T, floor: T) -> T:
    return tl.where(floor > x, floor, x)


@triton.jit
def _sgd(w: T, g: T, a: T, b: T, c: T, s: T, hyper: T, dim: T) -> tuple:
    return w - tl.load(hyper + LR) * _with_l2(w, g, hyper), a, b, c, s


@triton.jit
def _adagrad(w: T, g: T, squares: T, b: T, c: T, s: T, hyper: T, dim: T) -> tuple:
    g = _with_l2(w, g, hyper)
    squares = tl.where(squares > 0, squares, tl.load(hyper + L1)) + g * g
    step = tl.div_rn(tl.load(hyper + LR) * g, tl.sqrt_rn(squares) + tl.load(hyper + EPS))
    return w - step, squares, b, c, s


@triton.jit
def _rowwise_adagrad(w: T, g: T, a: T, b: T, c: T, squares: T, hyper: T, dim: T) -> tuple:
    lr, l2, max_norm = tl.load(hyper + LR), tl.load(hyper + L2), tl.load(hyper + MAX_NORM)
    squares = tl.where(squares > 0, squares, tl.load(hyper + L1)) + _mean_square(g + l2 * w, dim)
    k = tl.div_rn(lr, tl.sqrt_rn(squares) + tl.load(hyper + EPS))
    w = (1.0 - k * l2 - lr * tl.load(hyper + DECAY)) * w - k * g
    if max_norm > 0:
        norm = _norm(w)
        w *= tl.where(norm > max_norm, tl.div_rn(max_norm, norm), 1.0)
    return w, a, b, c, squares


@triton.jit
def _adam_direction(w: T, g: T, square: T, m: T, v: T, hyper: T) -> tuple:
    m = tl.load(hyper + BETA1) * m + tl.load(hyper + REST1) * g
    v = tl.load(hyper + BETA2) * v + tl.load(hyper + REST2) * square
    spread = tl.sqrt_rn(v * tl.load(hyper + UNBIAS2)) + tl.load(hyper + EPS)
    return tl.div_rn(m * tl.load(hyper + UNBIAS1), spread) + tl.load(hyper + DECAY) * w, m, v


@triton.jit
def _adam(w: T, g: T, m: T, v: T, c: T, s: T, hyper: T, dim: T) -> tuple:
    g = _with_l2(w, g, hyper)
    u, m, v = _adam_direction(w, g, g * g, m, v, hyper)
    return w - tl.load(hyper + LR) * u, m, v, c, s


@triton.jit
def _partial_rowwise_adam(w: T, g: T, m: T, b: T, c: T, v: T, hyper: T, dim: T) -> tuple:
    u, m, v = _adam_direction(w, g, _mean_square(g, dim), m, v, hyper)
    return w - tl.load(hyper + LR) * u, m, b, c, v


@triton.jit
def _trusted(w: T, u: T, dim: T) -> T:
    # With eps zero, the padding of `u` is 0 / 0.
    w_norm, u_norm = _norm(w), _norm(tl.where(tl.arange(0, u.shape[1])[None, :] < dim, u, 0.0))
    return tl.where((w_norm > 0) & (u_norm > 0), tl.div_rn(w_norm, u_norm), 1.0) * u


@triton.jit
def _lamb(w: T, g: T, m: T, v: T, c: T, s: T, hyper: T, dim: T) -> tuple:
    u, m, v = _adam_direction(w, g, g * g, m, v, hyper)
    return w - tl.load(hyper + LR) * _trusted(w, u, dim), m, v, c, s


@triton.jit
def _partial_rowwise_lamb(w: T, g: T, m: T, b: T, c: T, v: T, hyper: T, dim: T) -> tuple:
    u, m, v = _adam_direction(w, g, _mean_square(g, dim), m, v, hyper)
    return w - tl.load(hyper + LR) * _trusted(w, u, dim), m, b, c, v


@triton.jit
def _lars(w: T, g: T, m: T, b: T, c: T, s: T, hyper: T, dim: T) -> tuple:
    lr, l2 = tl.load(hyper + LR), tl.load(hyper + L2)
    w_norm = _norm(w)
    divisor = _norm(g) + l2 * w_norm
    rate = tl.div_rn(lr * tl.load(hyper + ETA) * w_norm, divisor)
    rate = tl.where((w_norm > 0) & (divisor > 0), rate, lr)
    m = tl.load(hyper + BETA1) * m + rate * (g + l2 * w)
    return w - m, m, b, c, s


@triton.jit
def _ftrl(w: T, g: T, z: T, n: T, c: T, s: T, hyper: T, dim: T) -> tuple:
    lr, l1 = tl.load(hyper + LR), tl.load(hyper + L1)
    if lr != 0:
        before = tl.sqrt_rn(n)
        n += g * g
        after = tl.sqrt_rn(n)
        # This is (after - before) / lr, without the cancellation once `n` is large.
        sigma = tl.where(after > 0, tl.div_rn(g * g, (after + before) * lr), 0.0)
        z += g - w * sigma
        q = tl.div_rn(tl.load(hyper + BETA1) + after, lr) + tl.load(hyper + L2)
        w = tl.where((tl.abs(z) > l1) & (q > 0), tl.div_rn(tl.where(z > 0, l1, -l1) - z, q), 0.0)
    return w, z, n, c, s


@triton.jit
def _momentum(w: T, g: T, m: T, b: T, c: T, s: T, hyper: T, dim: T) -> tuple:
    g, beta = _with_l2(w, g, hyper), tl.load(hyper + BETA1)
    if beta > 0:
        m = beta * m + tl.load(hyper + REST2) * g
        g = tl.where(tl.load(hyper + ETA) > 0, g + beta * m, m)
    return w - tl.load(hyper + LR) * g, m, b, c, s


@triton.jit
def _amsgrad(w: T, g: T, m: T, v: T, peak: T, s: T, hyper: T, dim: T) -> tuple:
    g = _with_l2(w, g, hyper)
    m = tl.load(hyper + BETA1) * m + tl.load(hyper + REST1) * g
    v = tl.load(hyper + BETA2) * v + tl.load(hyper + REST2) * (g * g)
    peak = _at_least(v, peak)
    spread = tl.sqrt_rn(peak * tl.load(hyper + UNBIAS2)) + tl.load(hyper + EPS)
    u = tl.div_rn(m * tl.load(hyper + UNBIAS1), spread) + tl.load(hyper + DECAY) * w
    return w - tl.load(hyper + LR) * u, m, v, peak, s


@triton.jit
def _rmsprop(w: T, g: T, v: T, b: T, c: T, s: T, hyper: T, dim: T) -> tuple:
    g = _with_l2(w, g, hyper)
    v = tl.load(hyper + BETA2) * v + tl.load(hyper + REST2) * (g * g)
    u = tl.div_rn(g, tl.sqrt_rn(v) + tl.load(hyper + EPS))
    return w - tl.load(hyper + LR) * u, v, b, c, s


@triton.jit
def _buffered_step(w: T, g: T, variance: T, m: T, hyper: T) -> tuple:
    u, beta = tl.div_rn(g, tl.sqrt_rn(variance) + tl.load(hyper + EPS)), tl.load(hyper + BETA1)
    if beta > 0:
        m = beta * m + u
        u = m
    return w - tl.load(hyper + LR) * u, m


@triton.jit
def _rmsprop_momentum(w: T, g: T, v: T, m: T, c: T, s: T, hyper: T, dim: T) -> tuple:
    g = _with_l2(w, g, hyper)
    v = tl.load(hyper + BETA2) * v + tl.load(hyper + REST2) * (g * g)
    w, m = _buffered_step(w, g, v, m, hyper)
    return w, v, m, c, s


@triton.jit
def _rmsprop_centered(w: T, g: T, v: T, m: T, mean: T, s: T, hyper: T, dim: T) -> tuple:
    g = _with_l2(w, g, hyper)
    v = tl.load(hyper + BETA2) * v + tl.load(hyper + REST2) * (g * g)
    mean += tl.load(hyper + REST2) * (g - mean)
    # Rounding can take a variance below zero.
    w, m = _buffered_step(w, g, _at_least(v - mean * mean, 0.0), m, hyper)
    return w, v, m, mean, s


FORMULAS = {
    Rule.SGD: _sgd,
    Rule.ADAGRAD: _adagrad,
    Rule.ROWWISE_ADAGRAD: _rowwise_adagrad,
    Rule.ADAM: _adam,
    Rule.PARTIAL_ROWWISE_ADAM: _partial_rowwise_adam,
    Rule.LAMB: _lamb,
    Rule.PARTIAL_ROWWISE_LAMB: _partial_rowwise_lamb,
    Rule.LARS: _lars,
    Rule.FTRL: _ftrl,
    Rule.MOMENTUM: _momentum,
    Rule.AMSGRAD: _amsgrad,
    Rule.RMSPROP: _rmsprop,
    Rule.RMSPROP_MOMENTUM: _rmsprop_momentum,
    Rule.RMSPROP_CENTERED: _rmsprop_centered,
}
