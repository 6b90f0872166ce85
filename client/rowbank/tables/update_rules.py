"""The optimizers that shards apply. docs/optimizers.md has their formulas."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rowbank_kernels.layout import Rule
from rowbank_proto.arrays import HYPER_NAMES
from rowbank_proto.errors import InvalidInput

from ..utils.checks import number, one_of


@dataclass(frozen=True)
class Optimizer:
    """An update rule. `max_gradient` clamps each element of an output's gradient before any sum."""

    lr: float = 0.01
    max_gradient: float | None = field(default=None, kw_only=True)

    rule: ClassVar[Rule]
    # The wire's name for each argument that has another.
    _wire_names: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        for name, value in self.settings().items():
            what = f"{name} of {type(self).__name__}"
            if name == "betas":
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise InvalidInput(f"{what} must be two numbers, not {value!r}")
                value = tuple(number(beta, what, 0) for beta in value)
                if max(value) >= 1:
                    raise InvalidInput(f"{what} must be below 1, not {value}")
            elif name == "weight_decay_mode":
                one_of(value, what, "l2", "decouple")
            elif name == "eps_mode":
                one_of(value, what, "adam", "sparse_adam")
            elif name == "nesterov":
                one_of(value, what, True, False)
            elif name != "max_gradient" or value is not None:
                value = number(value, what, 0, positive=name in ("eps", "max_gradient"))
            if name == "alpha" and value >= 1:
                raise InvalidInput(f"{what} must be below 1, not {value}")
            object.__setattr__(self, name, value)

    def settings(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in dataclasses.fields(self)}

    def _hyper(self) -> tuple[float, ...]:
        values = {self._wire_names.get(name, name): v for name, v in self.settings().items()}
        if "betas" in values:
            values["beta1"], values["beta2"] = values["betas"]
        if values.get("weight_decay_mode") == "decouple":
            values["decay"] = values.pop("l2")
        values |= {"rule": self.rule, "sparse_adam": values.get("eps_mode") == "sparse_adam"}
        return tuple(values.get(name, 1.0 if name == "eps" else 0.0) for name in HYPER_NAMES)


@dataclass(frozen=True)
class SGD(Optimizer):
    rule = Rule.SGD


@dataclass(frozen=True)
class Adagrad(Optimizer):
    eps: float = 1e-8

    rule = Rule.ADAGRAD


@dataclass(frozen=True)
class RowWiseAdagrad(Optimizer):
    eps: float = 1e-8
    weight_decay: float = 0.0
    weight_decay_mode: str = "l2"  # Or "decouple".
    max_norm: float = 0.0  # Zero is off.

    rule = Rule.ROWWISE_ADAGRAD
    _wire_names: ClassVar = {"weight_decay": "l2"}


@dataclass(frozen=True)
class _Moments(Optimizer):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0  # Decoupled, as in AdamW.

    _wire_names: ClassVar = {"weight_decay": "decay"}


@dataclass(frozen=True)
class Adam(_Moments):
    """With `eps_mode="sparse_adam"`, it adds eps before the bias correction, like SparseAdam."""

    eps_mode: str = field(default="adam", kw_only=True)

    rule = Rule.ADAM


class PartialRowWiseAdam(_Moments):
    rule = Rule.PARTIAL_ROWWISE_ADAM


class LAMB(_Moments):
    rule = Rule.LAMB


class PartialRowWiseLAMB(_Moments):
    rule = Rule.PARTIAL_ROWWISE_LAMB


@dataclass(frozen=True)
class LARS(Optimizer):
    momentum: float = 0.9
    eta: float = 0.001
    weight_decay: float = 0.0

    rule = Rule.LARS
    _wire_names: ClassVar = {"weight_decay": "l2"}


@dataclass(frozen=True)
class FTRL(Optimizer):
    beta: float = 0.0
    l1: float = 0.0
    l2: float = 0.0

    rule = Rule.FTRL


# The rest exist for tables that follow one of torch's optimizers, and `rb.optim` leaves them out.


@dataclass(frozen=True)
class Momentum(Optimizer):
    momentum: float = 0.9
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    rule = Rule.MOMENTUM
    _wire_names: ClassVar = {"weight_decay": "l2"}


@dataclass(frozen=True)
class AMSGrad(_Moments):
    weight_decay_mode: str = "l2"  # Or "decouple".

    rule = Rule.AMSGRAD
    _wire_names: ClassVar = {"weight_decay": "l2"}


@dataclass(frozen=True)
class RMSprop(Optimizer):
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0

    rule = Rule.RMSPROP
    _wire_names: ClassVar = {"weight_decay": "l2"}


@dataclass(frozen=True)
class MomentumRMSprop(RMSprop):
    momentum: float = 0.9

    rule = Rule.RMSPROP_MOMENTUM


@dataclass(frozen=True)
class CenteredRMSprop(RMSprop):
    momentum: float = 0.0

    rule = Rule.RMSPROP_CENTERED


BY_RULE: dict[int, type[Optimizer]] = {
    kind.rule: kind
    for family in (Optimizer, _Moments, RMSprop)
    for kind in family.__subclasses__()
    if kind is not _Moments
}


def check_optimizer(optimizer: Any, what: str) -> None:
    if not isinstance(optimizer, tuple(BY_RULE.values())):
        raise InvalidInput(
            f"{what} must be one of rb.optim's, such as rb.optim.RowWiseAdagrad(lr=0.05),"
            f" not {optimizer!r}"
        )
