"""The formulas of docs/optimizers.md, for one row.

Each takes the weights `w`, the gradient `g`, the row's state by name and the fields of a
`KERNEL_HYPER` record. It changes the state in place and returns the new weights.
"""

from collections.abc import Callable
from types import SimpleNamespace as Hyper

import torch
from torch import Tensor

from rowbank_kernels.layout import Rule

RowState = dict[str, Tensor]


def _sgd(w: Tensor, g: Tensor, state: RowState, h: Hyper) -> Tensor:
    return w - h.lr * (g + h.l2 * w)


def _momentum(w: Tensor, g: Tensor, state: RowState, h: Hyper) -> Tensor:
    g = g + h.l2 * w
    if h.beta1 > 0:
        m = state["momentum_buffer"] = h.beta1 * state["momentum_buffer"] + h.rest2 * g
        g = g + h.beta1 * m if h.eta > 0 else m
    return w - h.lr * g


def _adagrad(w: Tensor, g: Tensor, state: RowState, h: Hyper) -> Tensor:
    g = g + h.l2 * w
    state["sum"] = state["sum"].where(state["sum"] > 0, h.l1) + g**2
    return w - h.lr * g / (state["sum"].sqrt() + h.eps)


def _rowwise_adagrad(w: Tensor, g: Tensor, state: RowState, h: Hyper) -> Tensor:
    state["sum"] = state["sum"].where(state["sum"] > 0, h.l1) + ((g + h.l2 * w) ** 2).mean()
    k = h.lr / (state["sum"].sqrt() + h.eps)
    w = (1 - k * h.l2 - h.lr * h.decay) * w - k * g
    return w * h.max_norm / w.norm() if w.norm() > h.max_norm > 0 else w


def _adam_direction(w: Tensor, g: Tensor, square: Tensor, state: RowState, h: Hyper) -> Tensor:
    m = state["exp_avg"] = h.beta1 * state["exp_avg"] + h.rest1 * g
    v = state["exp_avg_sq"] = h.beta2 * state["exp_avg_sq"] + h.rest2 * square
    if "max_exp_avg_sq" in state:
        v = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], v)
    return m * h.unbias1 / ((v * h.unbias2).sqrt() + h.eps) + h.decay * w


def _adam(w: Tensor, g: Tensor, state: RowState, h: Hyper) -> Tensor:
    g = g + h.l2 * w
    return w - h.lr * _adam_direction(w, g, g**2, state, h)


def _partial_rowwise_adam(w: Tensor, g: Tensor, state: RowState, h: Hyper) -> Tensor:
    return w - h.lr * _adam_direction(w, g, (g**2).mean(), state, h)


def _trusted(w: Tensor, u: Tensor) -> Tensor:
    return u * w.norm() / u.norm() if w.norm() > 0 and u.norm() > 0 else u


def _lamb(w: Tensor, g: Tensor, state: RowState, h: Hyper) -> Tensor:
    return w - h.lr * _trusted(w, _adam_direction(w, g, g**2, state, h))


def _partial_rowwise_lamb(w: Tensor, g: Tensor, state: RowState, h: Hyper) -> Tensor:
    return w - h.lr * _trusted(w, _adam_direction(w, g, (g**2).mean(), state, h))


def _lars(w: Tensor, g: Tensor, state: RowState, h: Hyper) -> Tensor:
    divisor = g.norm() + h.l2 * w.norm()
    rate = h.lr * h.eta * w.norm() / divisor if w.norm() > 0 and divisor > 0 else h.lr
    state["momentum"] = h.beta1 * state["momentum"] + rate * (g + h.l2 * w)
    return w - state["momentum"]


def _ftrl(w: Tensor, g: Tensor, state: RowState, h: Hyper) -> Tensor:
    if h.lr == 0:
        return w
    before = state["sum"].sqrt()
    state["sum"] += g**2
    after = state["sum"].sqrt()
    z = state["linear"] = state["linear"] + g - w * (after - before) / h.lr
    q = (h.beta1 + after) / h.lr + h.l2
    return torch.where((z.abs() > h.l1) & (q > 0), (z.sign() * h.l1 - z) / q, 0)


def _rmsprop(w: Tensor, g: Tensor, state: RowState, h: Hyper) -> Tensor:
    g = g + h.l2 * w
    v = state["square_avg"] = h.beta2 * state["square_avg"] + h.rest2 * g**2
    if "grad_avg" in state:
        state["grad_avg"] += h.rest2 * (g - state["grad_avg"])
        v = (v - state["grad_avg"] ** 2).clamp(min=0)
    u = g / (v.sqrt() + h.eps)
    if "momentum_buffer" in state and h.beta1 > 0:
        u = state["momentum_buffer"] = h.beta1 * state["momentum_buffer"] + u
    return w - h.lr * u


FORMULAS: dict[Rule, Callable[[Tensor, Tensor, RowState, Hyper], Tensor]] = {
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
    Rule.AMSGRAD: _adam,
    Rule.RMSPROP: _rmsprop,
    Rule.RMSPROP_MOMENTUM: _rmsprop,
    Rule.RMSPROP_CENTERED: _rmsprop,
}
