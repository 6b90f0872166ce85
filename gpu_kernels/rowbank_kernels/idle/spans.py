"""The effect of the steps from any earlier one up to the present, at a cost that does not grow.

Steps that move no idle row are not counted here. Every figure depends on the settings alone, and
not on when it was worked out, so a shard that has restarted or loaded a checkpoint finds the same.

The figures take 76 to 92 bytes a step, once for all the tables of a parameter group.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import effects
from .effects import BLOCK, SPAN_EFFECT, STEP_EFFECT
from .quadrature import MOST_NODES
from .settings import IDLE_SETTINGS

_CHUNK = 1 << 14  # Steps that are described at a time.


class GrowingArray:
    """An array that is only appended to, so that a view of its start stays true."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._room, self.values = values[:0], values[:0]
        self.append(values)

    def append(self, more: NDArray[Any]) -> None:
        start, end = len(self.values), len(self.values) + len(more)
        if end > len(self._room):
            self._room = np.empty(end + end // 4, more.dtype)
            self._room[:start] = self.values
        if len(more):
            self._room[start:end] = more
        self.values = self._room[:end]


class Present(NamedTuple):
    """The arguments of `effects.fill_spans` that have these names, and their most nodes."""

    final: NDArray[np.void]
    final_nodes: NDArray[np.float32]
    after_block: NDArray[np.void]
    recent: NDArray[np.void]
    recent_nodes: NDArray[np.float32]
    horizon: int
    most_nodes: int


class SpanTable:
    """A block of steps is final at its *horizon*, by which Adam's sums from it have ended."""

    def __init__(self, rule: int) -> None:
        self.step = 0
        self._rule, self._settings, self._taken = rule, np.zeros(len(IDLE_SETTINGS)), 0
        self._recent = np.empty(0, STEP_EFFECT)  # The steps after the final ones.
        self._final = GrowingArray(np.empty(0, SPAN_EFFECT))
        self._nodes = GrowingArray(np.empty(0, np.float32))
        self._links = GrowingArray(np.empty(0, SPAN_EFFECT))  # To each horizon from the last.
        self._after_block = np.empty(0, SPAN_EFFECT)
        self._horizon = self._most_nodes = 0

    def advance(self, changes: NDArray[np.void], step: int) -> Present:
        """`changes` must begin with those of any earlier call."""
        while self.step < step:
            new = np.empty(min(step - self.step, _CHUNK), STEP_EFFECT)
            filled, taken, reached = effects.describe_steps(
                self._rule, changes[self._taken :], self._settings, self.step, step, new
            )
            self._recent = np.concatenate([self._recent, new[:filled]], dtype=STEP_EFFECT)
            self._taken, self.step = self._taken + taken, reached
            while (tail := effects.steps_until_ended(self._recent[BLOCK:])) >= 0:
                self._finish_block(BLOCK + tail)
        if len(self._after_block) < len(self._links.values):
            self._after_block = np.empty_like(self._links.values)
            effects.chain(self._links.values, self._after_block)
        recent, nodes = _sweep(self._recent, len(self._recent))
        most = max(self._most_nodes, int(recent["nodes"].max()))
        final = (self._final.values, self._nodes.values, self._after_block)
        return Present(*final, recent, nodes, self._horizon, most)

    def _finish_block(self, length: int) -> None:
        start = len(self._final.values)
        length = max(length, self._horizon - start)
        found, nodes = _sweep(self._recent[:length], BLOCK)
        found["first_node"] += len(self._nodes.values) // 2
        self._links.append(found[self._horizon - start :][:1])
        self._final.append(found[:BLOCK])
        self._nodes.append(nodes)
        self._most_nodes = max(self._most_nodes, int(found["nodes"].max()))
        self._recent, self._horizon = self._recent[BLOCK:], start + length


def _sweep(steps: NDArray[np.void], wanted: int) -> tuple[NDArray[np.void], NDArray[np.float32]]:
    found = np.empty(len(steps) + 1, SPAN_EFFECT)
    nodes = np.empty(2 * MOST_NODES * wanted, np.float32)
    used = effects.sweep(steps, wanted, np.empty(effects.SPACE), found, nodes)
    return found, nodes[: 2 * used].copy()
