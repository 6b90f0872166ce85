"""A torch optimizer's class and settings, as a rule and hyper-parameters for the shards."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from rowbank_kernels.layout import Rule
from rowbank_proto.arrays import HYPER_NAMES
from rowbank_proto.errors import InvalidInput

Group = Mapping[str, Any]
_LEAST_EPS = 1e-37  # Shards take no less. It differs from zero only where torch divides 0 by 0.


class Setting(NamedTuple):
    rule: Rule
    hyper: tuple[float, ...]
    moves_all: bool = False  # torch would also change the rows that have no gradient.


def _setting(rule: Rule, group: Group, moves_all: bool, **values: Any) -> Setting:
    values = {"lr": group["lr"], "eps": max(group.get("eps", 1.0), _LEAST_EPS), **values}
    hyper = tuple(float(values.get(name, 0)) for name in HYPER_NAMES)
    return Setting(rule, hyper, moves_all or bool(group.get("weight_decay")))


def _sgd(group: Group) -> Setting:
    if not group["momentum"]:
        return _setting(Rule.SGD, group, False, l2=group["weight_decay"])
    own = {"beta1": group["momentum"], "beta2": group["dampening"], "eta": group["nesterov"]}
    return _setting(Rule.MOMENTUM, group, True, l2=group["weight_decay"], **own)


def _adagrad(group: Group, rule: Rule = Rule.ADAGRAD) -> Setting:
    own = {"eta": group["lr_decay"], "l1": group["initial_accumulator_value"]}
    return _setting(rule, group, False, l2=group["weight_decay"], **own)


def _adam(group: Group) -> Setting:
    decay = "decay" if group["decoupled_weight_decay"] else "l2"
    own = {"beta1": group["betas"][0], "beta2": group["betas"][1], decay: group["weight_decay"]}
    return _setting(Rule.AMSGRAD if group["amsgrad"] else Rule.ADAM, group, True, **own)


def _sparse_adam(group: Group) -> Setting:
    first, second = group["betas"]
    return _setting(Rule.ADAM, group, False, beta1=first, beta2=second, eta=-1)


def _rmsprop(group: Group) -> Setting:
    rule = Rule.RMSPROP_MOMENTUM if group["momentum"] else Rule.RMSPROP
    own = {"beta1": group["momentum"], "beta2": group["alpha"], "l2": group["weight_decay"]}
    return _setting(Rule.RMSPROP_CENTERED if group["centered"] else rule, group, True, **own)


_READERS: dict[type, Callable[[Group], Setting]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adagrad: _adagrad,
    torch.optim.Adam: _adam,  # And AdamW, its subclass.
    torch.optim.SparseAdam: _sparse_adam,
    torch.optim.RMSprop: _rmsprop,
}


def reader_for(optimizer: Any, table: str) -> Callable[[Group], Setting]:
    """The function that reads this optimizer's groups. A subclass may not have its own `step`."""
    readers = dict(_READERS)
    if torchrec := sys.modules.get("torchrec.optim.rowwise_adagrad"):
        readers[torchrec.RowWiseAdagrad] = lambda group: _adagrad(group, Rule.ROWWISE_ADAGRAD)
    step = inspect.unwrap(type(optimizer).step)
    for kind, reader in readers.items():
        if isinstance(optimizer, kind) and inspect.unwrap(kind.step) is step:  # type: ignore[attr-defined]
            return reader
    raise InvalidInput(
        f"table {table!r} cannot follow {type(optimizer).__name__}. Give it to SGD, Adagrad, Adam,"
        " AdamW, SparseAdam, RMSprop or TorchRec's RowWiseAdagrad, beside this optimizer if you"
        f" like, or keep it local with exclude=[{table!r}]"
    )
