"""What rowbank adds to a user's module. A copy or a pickle of the module has none of it."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ..utils.torch_private import FORWARD_HOOKS, call_hooks, not_compiled

_ADDED = "_rowbank_attributes"


class _Hook:
    def __init__(self, module: nn.Module, work: Callable[..., None]) -> None:
        self._kind, self._work = type(module), work

    @not_compiled
    def __call__(self, module: nn.Module, *args: Any) -> None:
        if isinstance(module, self._kind):  # A quantiser gives its new module the old one's hooks.
            self._work(module, *args)

    def __reduce__(self) -> Any:
        return functools.partial, (_ignore,)


def _ignore(*_: Any) -> None:
    """What a hook becomes in a copy of such a new module."""


def add_attributes(module: nn.Module, **attributes: Any) -> None:
    attributes["__getstate__"] = functools.partial(plain_state, module)
    vars(module).setdefault(_ADDED, {_ADDED}).update(attributes)
    vars(module).update(attributes)


def add_forward_hooks(
    module: nn.Module, before: Callable[..., None], after: Callable[..., None] | None = None
) -> None:
    add_attributes(module)
    module.register_forward_pre_hook(_Hook(module, before), with_kwargs=True)
    if after:
        module.register_forward_hook(_Hook(module, after), always_call=True)


def has_user_hooks(module: nn.Module) -> bool:
    return not all(isinstance(hook, _Hook) for hook in call_hooks(module))


def plain_state(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    if isinstance(state, dict):
        state = {
            name: value for name, value in state.items() if name not in vars(module).get(_ADDED, ())
        }
        hooks = [item for name in FORWARD_HOOKS for item in state[name].items()]
        ours = {key for key, hook in hooks if isinstance(hook, _Hook)}
        for name in FORWARD_HOOKS:
            state[name] = collections.OrderedDict(
                i for i in state[name].items() if i[0] not in ours
            )
    return state
