"""The autograd node that leads from fetched rows back to their parameters.

It puts the rows' gradient in the store, and hands autograd at most a zero for each real
parameter. So torch sees which tables have a gradient, and runs their hooks.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rowbank_proto.errors import Error, InvalidInput

from ..exchange.store import GradientStore, SparseRows
from ..exchange.trainer import Trainer
from ..utils.checks import float_array
from ..utils.torch_private import (
    after_backward,
    backward_keeps_graph,
    backward_pass_id,
    gradient_hooks,
    native,
    will_accumulate,
)
from .arrays import Ids, id_array
from .scaling import refuse_scaled
from .table import RemoteTable, Stepper

# Given the store, the output's gradient, the tables that it is for, and whether it is to be
# stepped just as it is.
Deliver = Callable[[GradientStore, torch.Tensor, list[RemoteTable], bool], None]
Weigh = Callable[[torch.Tensor], torch.Tensor]  # Gives the per-sample weights' gradient.


class _FromTables(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: list[torch.Tensor], work: Any, weights: Any, *leaves: Any) -> Any:
        ctx.work, ctx.form = work, None if weights is None else (weights.device, weights.dtype)
        ctx.thread = backward_pass_id() == -1 and threading.get_ident()  # Unless it is recomputed.
        return out.pop()  # Passed in a list, or autograd would take it for a view of an input.

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if ctx.work is None:
            raise Error("backward ran twice through a rowbank lookup; pass retain_graph=True")
        (tables, deliver, weigh, is_reusable), for_weights = ctx.work, None
        if not (is_reusable or backward_keeps_graph()):  # As torch lets go of saved tensors.
            ctx.work = None
        if weigh:
            for_weights = weigh(gradients[0].detach()).to(*ctx.form)
            if torch.is_grad_enabled():  # That is, under create_graph=True.
                for_weights = first_order(for_weights, "a rowbank lookup's per-sample weights")
        for table in tables[:1] if ctx.thread else ():
            table.trainer.job.trainer_thread = ctx.thread
        nodes = [node for node, _ in ctx.next_functions[bool(weigh) :]]
        return None, None, for_weights, *_hand_over(tables, nodes, deliver, gradients[0].detach())


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, out: list[torch.Tensor], what: str) -> Any:
        ctx.what = what
        return out.pop()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise InvalidInput(
            f"the gradient of {ctx.what} cannot be differentiated again; look the rows up with an"
            " Embedding and work on its output, or keep the table local with exclude="
        )


def first_order(gradient: torch.Tensor, what: str) -> torch.Tensor:
    """Mark a gradient that was computed outside the graph, although one was asked for."""
    return _FirstOrder.apply(torch.empty(0, device="cpu", requires_grad=True), [gradient], what)


def _hand_over(
    tables: Sequence[RemoteTable], nodes: list[Any], deliver: Deliver, gradient: torch.Tensor
) -> list[torch.Tensor | None]:
    """Store the gradient for the tables that this pass asks for, and give each leaf's."""
    wanted: list[RemoteTable] = []
    leaves: list[torch.Tensor | None] = [None] * len(tables)
    is_final, task, is_second_order = True, backward_pass_id(), torch.is_grad_enabled()
    for at, (table, node) in enumerate(zip(tables, nodes)):
        if (accumulates := will_accumulate(node)) is None and table.trainer.captured is None:
            raise InvalidInput(f"autograd.grad must be given table {table.name!r} itself")
        with native():
            hooked = gradient_hooks(table.parameter) or gradient_hooks(table.parameter, True)
            is_trainable = table.parameter.requires_grad
        if accumulates is False or not is_trainable:
            is_final = False
            continue
        wanted.append(table)
        stepper = table.stepper
        if hooked or stepper is Stepper.TORCH_OPTIMIZER or not accumulates:
            leaves[at] = table.leaf_gradient()
        is_final &= stepper is Stepper.BACKWARD and leaves[at] is None
        if accumulates:
            table.is_hidden = table.has_overflowed = False
            table.is_second_order |= is_second_order
        if accumulates and stepper is Stepper.BACKWARD:
            _step_after_backward(table, task)
    if wanted:
        store = wanted[0].trainer.captured or wanted[0].trainer.store
        store.watch(task)
        deliver(store, gradient, wanted, is_final)
    return leaves


def _step_after_backward(table: RemoteTable, task: int) -> None:
    trainer = table.trainer
    if next(iter(trainer.fused.values()), None) != task:
        trainer.zero(list(trainer.fused))  # Whatever is left is from a pass that failed.
        trainer.fused = {}
        after_backward(functools.partial(_step_fused, trainer, task))
    trainer.fused[table] = task


def _step_fused(trainer: Trainer, task: int) -> None:
    tables, trainer.fused = list(trainer.fused), {}
    try:
        refuse_scaled(task, tables[0].name)
        for table in tables:
            table.check_step()
            table.parameter.follow_marks()
        trainer.step(tables, fused=True)
    except Exception as error:
        # Raised last, so that DDP's own callback runs and it is ready for another step.
        after_backward(functools.partial(_raise, error))
    finally:
        trainer.store.zero(tables)
        for table in filter(RemoteTable.has_real_gradient, tables):
            table.parameter.grad = None


def _raise(error: Exception) -> None:
    raise error


def attach(
    out: torch.Tensor,
    tables: Sequence[RemoteTable],
    deliver: Deliver,
    weighing: tuple[torch.Tensor, Weigh] | tuple[None, None] = (None, None),
    is_reusable: bool = False,
) -> torch.Tensor:
    """`out`, as a result of the tables and of any per-sample weights."""
    work, leaves = (tables, deliver, weighing[1], is_reusable), (t.parameter for t in tables)
    return _FromTables.apply([out], work, weighing[0], *leaves)


def trains(table: RemoteTable) -> bool:
    """Whether what is fetched now needs a gradient."""
    return torch.is_grad_enabled() and table.is_trainable()


def attach_rows(rows: torch.Tensor, table: RemoteTable, ids: Ids | None) -> torch.Tensor:
    """The same for the rows of some ids, or of all."""
    some = torch.from_numpy(id_array(range(len(rows)) if ids is None else ids))

    def deliver(store: GradientStore, gradient: torch.Tensor, *_: object) -> None:
        values = torch.from_numpy(float_array(gradient.to_dense(), "a gradient").copy())
        store.add_rows(table, backward_pass_id(), SparseRows(some, values))

    return attach(rows.detach(), [table], deliver, is_reusable=True)
