"""A row's initial value: a pure function of the table's name and seed, the id and the column."""

from dataclasses import dataclass

from rowbank_proto.errors import InvalidInput

from .utils.checks import number

__all__ = ["Constant", "Normal", "Uniform"]


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float

    def __post_init__(self) -> None:
        if number(self.low, "low") > number(self.high, "high"):
            raise InvalidInput(f"low ({self.low}) is above high ({self.high})")


@dataclass(frozen=True)
class Normal:
    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        number(self.mean, "mean")
        number(self.std, "std", 0)


@dataclass(frozen=True)
class Constant:
    value: float = 0.0

    def __post_init__(self) -> None:
        number(self.value, "value")


Initialiser = Uniform | Normal | Constant
