"""An offloaded model and its optimizers, under the names that TorchRec's checkpoints use."""

from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.errors import InvalidInput

from ..job.team import awaits_group
from ..optim import SparseOptimizer
from ..parameters import is_remote
from ..parameters.rules import reader_for
from ..parameters.table import RemoteTable, Stepper
from ..parameters.tensors import source_of
from ..utils.torch_private import unwrapped


class TableRule(NamedTuple):
    rule: Rule
    initial_sum: float = 0.0


class KeyedModel:
    def __init__(self, model: Any, optimizer: Any) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidInput(f"model must be an offloaded nn.Module, not {type(model).__name__}")
        if awaits_group():
            raise InvalidInput("this is one of several ranks; call init_process_group first")
        self.module = unwrapped(model)
        state = self.module.state_dict()
        self.dense = {key: value for key, value in state.items() if not is_remote(value)}
        self.tables: dict[str, RemoteTable] = {
            key: source_of(value).table for key, value in state.items() if is_remote(value)
        }
        trainers = {table.trainer for table in self.tables.values()}
        if len(trainers) != 1:
            raise InvalidInput(
                f"the model has tables on {len(trainers)} connections; call rb.offload on it"
                " first, with one cluster"
            )
        self.catalog = trainers.pop().catalog
        self.keys = {parameter: key for key, parameter in self.module.named_parameters()}
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self.optimizers: list[Optimizer] = [
            own for own in given if own is not None and not isinstance(own, SparseOptimizer)
        ]
        for own in self.optimizers:
            if not isinstance(own, Optimizer) or type(own).__module__ == "torchrec.optim.keyed":
                raise InvalidInput(
                    "optimizer must be one of torch's or a list of them, without TorchRec's keyed"
                    f" wrappers, not {type(own).__name__}"
                )
            if any(parameter not in self.keys for parameter, _ in parameters_in(own)):
                raise InvalidInput(f"this {type(own).__name__} has parameters of another model")

    def rule_of(self, table: RemoteTable) -> TableRule | None:
        """The rule that will train it. None if it follows an optimizer that was not given."""
        if table.stepper is not Stepper.TORCH_OPTIMIZER:
            return TableRule(Rule(table.stored().spec.optimizer.rule))
        for optimizer in self.optimizers if table.is_trainable() else ():
            for parameter, group in parameters_in(optimizer):
                if parameter is table.parameter:
                    setting = reader_for(optimizer, table.name)(group)
                    return TableRule(setting.rule, setting.values["initial_sum"])
        return None


def parameters_in(optimizer: Optimizer) -> list[tuple[Any, dict[str, Any]]]:
    """Each with its group, in the order in which a `state_dict` numbers them."""
    return [(own, group) for group in optimizer.param_groups for own in group["params"]]


def state_names(rule: Rule) -> list[str]:
    return [name for names in STATE[rule] for name in names]


def in_collection(key: str) -> tuple[str, str] | None:
    """For a collection's weight: the collection's prefix, and TorchRec's name for the table."""
    *owner, kind, name, _ = ["", "", *key.split(".")]
    if kind not in ("embedding_bags", "embeddings"):
        return None
    return "".join(f"{part}." for part in owner if part), name


def fused_names(key: str, rule: Rule) -> dict[str, str]:
    """What TorchRec's fused optimizer calls each kind of a weight's state, if it can have one."""
    if not (place := in_collection(key)):
        return {}
    names = state_names(rule)
    return {name: f"{place[1]}.{'momentum1' if name == names[0] else name}" for name in names}


def key_path(key: Any, what: str) -> tuple[str, ...]:
    if not isinstance(key, str):
        raise InvalidInput(f"{what} must be a string, such as 'model' or '', not {key!r}")
    return tuple(filter(None, key.split(".")))
