"""A torch optimizer's class and settings, as a rule and hyper-parameters for the shards."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from rowbank_kernels.idle.settings import IdleRows, idle_rows_under
from rowbank_kernels.layout import Rule
from rowbank_proto.arrays import HYPER_NAMES
from rowbank_proto.errors import InvalidInput

Group = Mapping[str, Any]
_LEAST_EPS = 1e-37  # Shards take no less. It differs from zero only where torch divides 0 by 0.
_WITH_BUFFER = {Rule.SGD: Rule.MOMENTUM, Rule.RMSPROP: Rule.RMSPROP_MOMENTUM}


class Setting(NamedTuple):
    rule: Rule
    values: dict[str, float]  # By the wire's names.
    hyper: tuple[float, ...]
    idle_rows: IdleRows

    @classmethod
    def of(cls, rule: Rule, given: Mapping[str, Any]) -> "Setting":
        values = {name: float(given.get(name, 0)) for name in HYPER_NAMES} | {"rule": float(rule)}
        return cls(rule, values, tuple(values.values()), idle_rows_under(rule, values))

    def keeping(self, stored: int) -> "Setting":
        """torch keeps a momentum buffer while a schedule takes the momentum through zero."""
        return (
            Setting.of(Rule(stored), self.values) if _WITH_BUFFER.get(self.rule) == stored else self
        )


def _setting(rule: Rule, group: Group, moves: bool, **values: Any) -> Setting:
    values = {"lr": group["lr"], "eps": max(group.get("eps", 1.0), _LEAST_EPS), **values}
    return Setting.of(rule, values | {"moves_idle_rows": bool(moves or group.get("weight_decay"))})


def _sgd(group: Group) -> Setting:
    own = {name: group[name] for name in ("momentum", "dampening", "nesterov")}
    rule = Rule.MOMENTUM if group["momentum"] else Rule.SGD
    return _setting(rule, group, group["momentum"], l2=group["weight_decay"], **own)


def _adagrad(group: Group, rule: Rule = Rule.ADAGRAD) -> Setting:
    own = {"lr_decay": group["lr_decay"], "initial_sum": group["initial_accumulator_value"]}
    return _setting(rule, group, False, l2=group["weight_decay"], **own)


def _adam(group: Group) -> Setting:
    decay = "decay" if group["decoupled_weight_decay"] else "l2"
    own = {"beta1": group["betas"][0], "beta2": group["betas"][1], decay: group["weight_decay"]}
    return _setting(Rule.AMSGRAD if group["amsgrad"] else Rule.ADAM, group, True, **own)


def _sparse_adam(group: Group) -> Setting:
    first, second = group["betas"]
    return _setting(Rule.ADAM, group, False, beta1=first, beta2=second, sparse_adam=True)


def _rmsprop(group: Group) -> Setting:
    rule = Rule.RMSPROP_MOMENTUM if group["momentum"] else Rule.RMSPROP
    own = {"momentum": group["momentum"], "alpha": group["alpha"], "l2": group["weight_decay"]}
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
    # Adagrad fills its sums from its constructor's argument, whatever a group says.
    fixed = {"initial_accumulator_value": optimizer.defaults.get("initial_accumulator_value")}
    step = inspect.unwrap(type(optimizer).step)
    for kind, reader in readers.items():
        if isinstance(optimizer, kind) and inspect.unwrap(kind.step) is step:  # type: ignore[attr-defined]
            return lambda group: reader({**group, **fixed})
    raise InvalidInput(
        f"table {table!r} cannot follow {type(optimizer).__name__}. Give it to SGD, Adagrad, Adam,"
        " AdamW, SparseAdam, RMSprop or TorchRec's RowWiseAdagrad, beside this optimizer if you"
        f" like, or keep it local with exclude=[{table!r}]"
    )
