"""How a row is laid out in memory. The layout is also a stored format (docs/formats.md).

A *record* is a row's weights followed by its optimizer state. It is measured in 4-byte *words*
and held in float32 buffers whatever the row's type. Each block starts on a multiple of four
words, so that GPUs can use 16-byte loads, and the padding is zero:

    weights (FP32, or two FP16 or BF16 values a word) | FP32 vectors, `dim` each | FP32 scalars

A record has the layout of the rule that its cell had at its last change. Adagrad's `sum` is 0 until
it is first changed, and until then stands for the optimizer's `initial_accumulator_value`.

To add an optimizer:
1. Give it the next number in `Optimizer.Rule` of table.proto, and run `make proto`.
2. Add that number to `Rule`, and the names of its state to `STATE`.
3. Write its formula in the rules.py of reference/, cpu/ and triton/, and name it there in
   `FORMULAS` or, on the CPU, in `apply_rule`. The kernel tests then compare the three.
4. Add a class to the client's tables/update_rules.py, whose `_wire_names` map its arguments onto
   `HYPER_NAMES`, and export it from `rowbank.optim`. Check any bounds in the server's
   state/hyper.py. If a torch optimizer should map to it, add a reader to parameters/rules.py, and
   say in idle/settings.py what becomes of its idle rows.
5. Add its formula to docs/optimizers.md, and its name to docs/api.md.
"""

from enum import IntEnum
from typing import NamedTuple

MAX_DIM = 4096


class RowType(IntEnum):
    FP32 = 0
    FP16 = 1
    BF16 = 2


class Rule(IntEnum):
    """An optimizer's update rule. The formulas are in docs/optimizers.md."""

    SGD = 0
    ADAGRAD = 1
    ROWWISE_ADAGRAD = 2
    ADAM = 3
    PARTIAL_ROWWISE_ADAM = 4
    LAMB = 5
    PARTIAL_ROWWISE_LAMB = 6
    LARS = 7
    FTRL = 8
    MOMENTUM = 9
    AMSGRAD = 10
    RMSPROP = 11
    RMSPROP_MOMENTUM = 12
    RMSPROP_CENTERED = 13


class StateNames(NamedTuple):
    """The names of a rule's state, in record order. All state starts at zero."""

    vectors: tuple[str, ...] = ()
    scalars: tuple[str, ...] = ()


STATE = {
    Rule.SGD: StateNames(),
    Rule.ADAGRAD: StateNames(vectors=("sum",)),
    Rule.ROWWISE_ADAGRAD: StateNames(scalars=("sum",)),
    Rule.ADAM: StateNames(vectors=("exp_avg", "exp_avg_sq")),
    Rule.PARTIAL_ROWWISE_ADAM: StateNames(vectors=("exp_avg",), scalars=("exp_avg_sq",)),
    Rule.LAMB: StateNames(vectors=("exp_avg", "exp_avg_sq")),
    Rule.PARTIAL_ROWWISE_LAMB: StateNames(vectors=("exp_avg",), scalars=("exp_avg_sq",)),
    Rule.LARS: StateNames(vectors=("momentum",)),
    Rule.FTRL: StateNames(vectors=("linear", "sum")),
    Rule.MOMENTUM: StateNames(vectors=("momentum_buffer",)),
    Rule.AMSGRAD: StateNames(vectors=("exp_avg", "exp_avg_sq", "max_exp_avg_sq")),
    Rule.RMSPROP: StateNames(vectors=("square_avg",)),
    Rule.RMSPROP_MOMENTUM: StateNames(vectors=("square_avg", "momentum_buffer")),
    Rule.RMSPROP_CENTERED: StateNames(vectors=("square_avg", "momentum_buffer", "grad_avg")),
}


def padded(words: int) -> int:
    return (words + 3) // 4 * 4


def weight_words(dim: int, row_type: int) -> int:
    """The size of a record's weights, which is where its state begins."""
    return padded(dim if row_type == RowType.FP32 else (dim + 1) // 2)


def state_columns(dim: int, row_type: int, rule: int) -> dict[str, slice]:
    """The words of a record that each of the optimizer's named states occupies."""
    state = STATE[Rule(rule)]
    at = weight_words(dim, row_type)
    columns = {}
    for name in state.vectors:
        columns[name] = slice(at, at + dim)
        at += padded(dim)
    for index, name in enumerate(state.scalars):
        columns[name] = slice(at + index, at + index + 1)
    return columns


def record_words(dim: int, row_type: int, rule: int) -> int:
    state = STATE[Rule(rule)]
    vectors = len(state.vectors) * padded(dim)
    return weight_words(dim, row_type) + vectors + padded(len(state.scalars))


def moments_of(rule: int) -> tuple[int, int, int]:
    """Which of a rule's vectors are its momentum, its second moment and a third; -1 for none."""
    vectors = STATE[Rule(rule)].vectors
    kinds = (
        ("exp_avg", "momentum_buffer"),
        ("exp_avg_sq", "square_avg"),
        ("max_exp_avg_sq", "grad_avg"),
    )
    first, second, third = (
        [at for at, v in enumerate(vectors) if v in own] or [-1] for own in kinds
    )
    return first[0], second[0], third[0]
