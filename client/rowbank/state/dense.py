"""A model's state without its tables."""

import collections
from collections.abc import Mapping
from typing import Any

from torch import nn

from rowbank_proto.errors import InvalidInput

from .optimizer import OptimizerWithRemoteState
from .views import TableView


def _unwrapped(model: Any) -> nn.Module:
    """So that the keys do not depend on how a job happens to wrap the model."""
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"expected a model or a SparseOptimizer, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def dense_state_dict(model: nn.Module | OptimizerWithRemoteState) -> dict[str, Any]:
    """The `state_dict` of a model or a SparseOptimizer, less what `cluster.save` stores."""
    if isinstance(model, OptimizerWithRemoteState):
        return model.state_dict() | {"state": {}}
    state = _unwrapped(model).state_dict()
    for key in [key for key, value in state.items() if isinstance(value, TableView)]:
        del state[key]
    return state


def load_dense_state_dict(
    model: nn.Module | OptimizerWithRemoteState, state_dict: Mapping[str, Any], strict: bool = True
) -> Any:
    """Like `load_state_dict`, but it neither needs nor changes the tables."""
    if not isinstance(state_dict, Mapping):
        raise InvalidInput(f"state_dict must be a dict, not {type(state_dict).__name__}")
    if isinstance(model, OptimizerWithRemoteState):
        return model.load_state_dict({**state_dict, "state": {}})
    model = _unwrapped(model)
    whole: Any = collections.OrderedDict(state_dict)
    whole._metadata = getattr(state_dict, "_metadata", None)
    # Loading a table's own view changes nothing.
    whole.update({k: v for k, v in model.state_dict().items() if isinstance(v, TableView)})
    return model.load_state_dict(whole, strict)
