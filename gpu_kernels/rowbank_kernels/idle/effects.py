"""The effect on an idle row of one step, and of many. The arithmetic is FP64.

With `w` the weights, `m` the momentum and `v` the second moment, steps without a gradient give

    w' = ww * w + wm * m - sum(weight * m / (sqrt(v) + offset)),  m' = mw * w + mm * m,  v' = vv * v

The sum is Adam's. AMSGrad has `max(its maximum, peak * v)` for the `v` in it.
"""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.jit import I64, OutF32, inline, kernel, reads, writes
from ..cpu.simd import prefetch
from ..interface import KERNEL_SPAN
from ..layout import Rule
from .quadrature import MOST_NODES, add_term, nodes_needed, solve
from .settings import IDLE_SETTINGS, SETTING_CHANGE

_FACTORS = ("ww", "wm", "mw", "mm", "vv", "peak")
# The step adds a term to Adam's sum. Seen from before the step, every term has `ratio` times its
# weight, and is `shift` further on.
STEP_EFFECT = np.dtype([(name, "f8") for name in (*_FACTORS, "weight", "place", "ratio", "shift")])
SPAN_EFFECT = np.dtype(
    [("ww", "f8"), *((name, "f4") for name in _FACTORS[1:]), ("nodes", "i4"), ("first_node", "i8")]
)
BLOCK = 128  # The effects from this many steps become final together.
SPACE = 5 * (MOST_NODES + 1)  # The size of a sweep's work space.
_ENDED, _LONGEST_SUM = 1e-9, 1 << 15  # The second is only for settings that no step can have.
_TINY = 1e-25  # A smaller factor is zero, since processors are slow with subnormal numbers.
NO_ROW, WITHOUT_STATE, WHOLE = 0, 1, 2  # What an id has.

Changes = Annotated[NDArray[np.void], reads(SETTING_CHANGE)]
Steps = Annotated[NDArray[np.void], reads(STEP_EFFECT)]
OutSteps = Annotated[NDArray[np.void], writes(STEP_EFFECT)]
Effects = Annotated[NDArray[np.void], reads(SPAN_EFFECT)]
OutEffects = Annotated[NDArray[np.void], writes(SPAN_EFFECT)]
OutSpans = Annotated[NDArray[np.void], writes(KERNEL_SPAN)]
F64 = Annotated[NDArray[np.float64], reads(np.float64)]
OutF64 = Annotated[NDArray[np.float64], writes(np.float64)]
U8 = Annotated[NDArray[np.uint8], reads(np.uint8)]
U64 = Annotated[NDArray[np.uint64], reads(np.uint64)]
Nodes = Annotated[NDArray[np.float32], reads(np.float32)]
_SETTINGS, _NOTHING = len(IDLE_SETTINGS), (1.0, 0.0, 0.0, 1.0, 1.0, 0.0)


@inline
def _factors(effect: Any) -> Any:
    wm, mw, mm = np.float64(effect["wm"]), np.float64(effect["mw"]), np.float64(effect["mm"])
    return effect["ww"], wm, mw, mm, np.float64(effect["vv"]), np.float64(effect["peak"])


@inline
def _flushed(factor: float) -> float:
    return factor if abs(factor) > _TINY else 0.0


@inline
def _put(effect: Any, factors: Any) -> None:
    effect["ww"], effect["wm"], effect["mw"], effect["mm"], effect["vv"], effect["peak"] = factors


@inline
def _then(first: Any, second: Any) -> Any:
    (ww, wm, mw, mm, vv, peak), (a, b, c, d, e, f) = first, second
    return (
        _flushed(a * ww + b * mw),
        _flushed(a * wm + b * mm),
        _flushed(c * ww + d * mw),
        _flushed(c * wm + d * mm),
        _flushed(vv * e),
        max(peak, vv * f),
    )


@inline
def _describe(rule: int, settings: Any, step: int, out: Any) -> None:
    _, start, lr, eps, beta1, beta2, momentum, dampening, nesterov, alpha, l2, decay = settings
    count = max(step - start, 1.0)
    _put(out, _NOTHING)
    out["weight"] = out["place"] = out["ratio"] = out["shift"] = 0.0
    if rule in (Rule.ADAM.value, Rule.AMSGRAD.value):
        _put(out, (1 - lr * decay, 0.0, 0.0, beta1, beta2, beta2))
        if beta1 > 0:
            unbiased = math.sqrt(1 - beta2**count)
            out["weight"], out["place"] = lr * unbiased / (1 - beta1**count), np.log(eps * unbiased)
            root = math.sqrt(beta2) if rule == Rule.ADAM.value else 1.0
            out["ratio"], out["shift"] = beta1 / root, -np.log(root)
    elif rule in (Rule.SGD.value, Rule.MOMENTUM.value):
        out["ww"] = 1 - lr * l2
        if rule == Rule.MOMENTUM.value and momentum > 0:
            mw, share = l2 * (1 - dampening * (count > 1)), momentum if nesterov else 1.0
            ww = 1 - lr * (l2 * (nesterov > 0) + share * mw)
            _put(out, (ww, -lr * share * momentum, mw, momentum, 1.0, 0.0))
    else:
        out["vv"] = alpha
        if rule != Rule.RMSPROP.value and momentum > 0:
            out["wm"], out["mm"] = -lr * momentum, momentum


@kernel
def describe_steps(
    rule: int, changes: Changes, settings: OutF64, step: int, last: int, out: OutSteps
) -> tuple[int, int, int]:
    """Fill `out` for the moving steps after `step`, and keep `settings` up to date.

    Returns how many it filled, how many changes it took, and the step that it reached.
    """
    filled = taken = 0
    while step < last and filled < len(out):
        while taken < len(changes) and changes[taken]["step"] <= step + 1:
            if changes[taken]["field"] < _SETTINGS:
                settings[changes[taken]["field"]] = changes[taken]["value"]
            taken += 1
        if settings[0]:
            step, filled = step + 1, filled + 1
            _describe(rule, settings, step, out[filled - 1])
        else:
            step = min(changes[taken]["step"] - 1, last) if taken < len(changes) else last
    return filled, taken, step


@kernel
def steps_until_ended(steps: Steps) -> int:
    """After how many of these steps every sum that began before them has ended, or -1."""
    left = 1.0
    for at in range(len(steps)):
        left *= steps[at]["ratio"]
        if not left > _ENDED or at == _LONGEST_SUM:
            return at + 1
    return -1


@kernel
def sweep(steps: Steps, wanted: int, space: OutF64, effects: OutEffects, nodes: OutF32) -> int:
    """Give the effect of `steps[at:]` for every `at`, and the sum's nodes for the first `wanted`.

    A node is a weight and an offset. Returns how many there are.
    """
    room, size, used = MOST_NODES + 1, 0, 0
    factors: Any = _NOTHING
    centres, links, places = space[:room], space[room : 2 * room], space[2 * room : 3 * room]
    others, shares = space[3 * room : 4 * room], space[4 * room :]
    for row in range(room):
        centres[row] = links[row] = 0.0
    for at in range(len(steps), -1, -1):
        if at < len(steps):
            step = steps[at]
            weight = step["weight"] * factors[0]
            if weight > 0:
                size = add_term(centres, links, size, weight, step["place"])
            links[0] *= math.sqrt(step["ratio"])
            for row in range(size):
                centres[row] += step["shift"]
            factors = _then(_factors(step), factors)
        count = nodes_needed(centres, links, size) if at < wanted and links[0] > 0 else 0
        _put(effects[at], factors)
        effects[at]["first_node"], effects[at]["nodes"] = used, count
        for row in range(count):
            places[row], others[row] = centres[row], links[row]
        solve(places, others, shares, count)
        for row in range(count):
            nodes[2 * used] = (links[0] * shares[row]) ** 2
            nodes[2 * used + 1], used = min(max(np.exp(places[row]), 1e-37), 1e37), used + 1
    return used


@kernel
def chain(links: Effects, out: OutEffects) -> None:
    """Give the effect of `links[at + 1 :]` for every `at`."""
    factors = _NOTHING
    for at in range(len(links) - 1, -1, -1):
        _put(out[at], factors)
        factors = _then(_factors(links[at]), factors)


@inline
def _last_up_to(values: Any, value: Any) -> int:
    low, high = 0, len(values) - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if values[middle] <= value else (low, middle - 1)
    return low


@inline
def _moving_steps(run_starts: Any, run_counts: Any, step: int) -> int:
    """How many of the steps up to this one moved idle rows."""
    run = _last_up_to(run_starts, step)
    return min(run_counts[run] + step - run_starts[run], run_counts[run + 1])


@inline
def _since(final: Any, after_block: Any, recent: Any, horizon: int, at: int) -> Any:
    """The factors of the moving steps after the first `at`, and their nodes' gain and place.

    The earliest have a `final` effect up to their block's horizon, and `after_block` leads from
    there to the last `horizon`. That step is one of the `recent` ones, which lead to the present.
    """
    if at >= len(final):
        own = recent[at - len(final)]
        return _factors(own), 1.0, own["first_node"], own["nodes"]
    rest = _then(_factors(after_block[at // BLOCK]), _factors(recent[horizon - len(final)]))
    return _then(_factors(final[at]), rest), rest[0], final[at]["first_node"], final[at]["nodes"]


@kernel
def factor_since(
    run_starts: I64,
    run_counts: I64,
    final: Effects,
    final_nodes: Nodes,
    after_block: Effects,
    recent: Effects,
    recent_nodes: Nodes,
    horizon: int,
    step: int,
) -> float:
    """What a row that had no state at that step has been multiplied by."""
    at = _moving_steps(run_starts, run_counts, step)
    return _since(final, after_block, recent, horizon, at)[0][0]


@kernel
def fill_spans(
    run_starts: I64,
    run_counts: I64,
    first_ids: U64,
    births: I64,
    scales: F64,
    final: Effects,
    final_nodes: Nodes,
    after_block: Effects,
    recent: Effects,
    recent_nodes: Nodes,
    horizon: int,
    ids: I64,
    steps: I64,
    kinds: U8,
    spans: OutSpans,
    nodes: OutF32,
) -> int:
    """Describe each row's way to the present, and return how many nodes that took."""
    used = 0
    for row in range(len(ids)):
        prefetch(final, _moving_steps(run_starts, run_counts, steps[min(row + 16, len(ids) - 1)]))
        step, scale, span = steps[row], 1.0, spans[row]
        if kinds[row] == NO_ROW:
            birth = _last_up_to(first_ids, np.uint64(ids[row]))
            step, scale = births[birth], scales[birth]
        at = _moving_steps(run_starts, run_counts, step)
        factors, gain, first, count = _since(final, after_block, recent, horizon, at)
        source = final_nodes if at < len(final) else recent_nodes
        ww, wm, mw, mm, vv, peak = factors
        # A row is caught up again and again, so rounding must not favour a factor near 1. An
        # initial row is multiplied only once, which any reader can repeat.
        span["keep"], span["shrink"] = (scale * ww, 0.0) if kinds[row] == NO_ROW else (1.0, 1 - ww)
        span["pull"], span["leak"], span["first"], span["second"] = -wm, scale * mw, mm, vv
        span["peak"], span["has_state"] = peak, kinds[row] == WHOLE
        span["first_node"], span["nodes"] = used, count * span["has_state"]
        for node in range(first, first + span["nodes"]):
            nodes[2 * used] = _flushed(source[2 * node] * gain)
            nodes[2 * used + 1], used = source[2 * node + 1], used + 1
    return used
