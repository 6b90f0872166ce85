"""Keeping tables from code of transformers and PEFT that would fetch them whole."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..parameters import is_remote
from ..utils.torch_private import unwrapped


def remote_weights(model: nn.Module) -> dict[str, Any]:
    """The remote parameters, under each of their keys in the model's `state_dict`."""
    named = unwrapped(model).named_parameters(remove_duplicate=False)
    return {key: weight for key, weight in named if is_remote(weight)}


@contextlib.contextmanager
def without_tables(model: nn.Module, optimizer: Optimizer | None = None) -> Iterator[None]:
    """Meanwhile no `state_dict` has a table: the model's, an inner module's or the optimizer's."""

    def drop_weights(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for name, weight in module.named_parameters(recurse=False):
            if is_remote(weight):
                state.pop(prefix + name, None)

    def drop_state(own: Optimizer, saved: dict[str, Any]) -> None:
        groups = zip(saved["param_groups"], own.param_groups)
        pairs = (pair for one, other in groups for pair in zip(one["params"], other["params"]))
        tables = {number for number, weight in pairs if is_remote(weight)}
        saved["state"] = {at: state for at, state in saved["state"].items() if at not in tables}

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if any(map(is_remote, module.parameters(recurse=False))):
                stack.enter_context(module.register_state_dict_post_hook(drop_weights))
        if optimizer is not None:
            inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps it.
            stack.enter_context(inner.register_state_dict_post_hook(drop_state))
        yield


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object, a class or a module that attribute for a while."""
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before[name]) if name in before else delattr(owner, name)
