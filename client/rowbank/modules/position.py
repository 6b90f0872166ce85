"""Learned weights for the positions in a bag."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from rowbank_proto.errors import InvalidInput

from ..exchange.batch import UnknownKey
from ..exchange.inputs import Inputs, offsets_of, positions_in_bags
from ..exchange.lookup import Request
from ..parameters.lookups import PlannedLookup
from ..utils.checks import integer
from ..utils.torch_private import not_compiled, parameters_of
from .collections import EmbeddingBagCollection
from .jagged import inputs_for, pool


def check_lengths(inputs: Inputs, limits: Mapping[str, int]) -> None:
    lengths, edges = np.diff(inputs.offsets), offsets_of(inputs.strides)
    for key, first, last in zip(inputs.keys, edges, edges[1:]):
        if key in limits and (longest := lengths[first:last].max(initial=0)) > limits[key]:
            raise InvalidInput(
                f"feature {key!r} has a bag of {longest} ids, but only {limits[key]} position"
                " weights; shorten the bag, or raise the feature's maximum length"
            )


class _ByFeature(nn.Module):
    """Parameters by feature. nn.ParameterDict refuses names such as "items" and "user.city"."""

    def __init__(self, lengths: Mapping[str, int]) -> None:
        super().__init__()
        for key, length in lengths.items():
            parameters_of(self)[self._escaped(key)] = nn.Parameter(torch.ones(length))

    @staticmethod
    def _escaped(key: str) -> str:
        return key.replace("%", "%25").replace(".", "%2E")

    def __getitem__(self, key: str) -> torch.Tensor:
        weights = parameters_of(self).get(self._escaped(key))
        if weights is None:
            raise UnknownKey(f"feature {key!r} has no position weights")
        return weights


class PositionWeighted(nn.Module):
    """Weighs the jth id of each of a feature's bags by `position_weights[feature][j]`.

    These are dense parameters that start at one. A bag may not be longer than its feature's entry
    in `max_lengths`. Other features get the weight one, and a batch's own weights are not used.
    """

    def __init__(self, bags: EmbeddingBagCollection, max_lengths: Mapping[str, int]) -> None:
        super().__init__()
        if not isinstance(bags, EmbeddingBagCollection):
            raise InvalidInput(
                f"PositionWeighted wraps an rb.EmbeddingBagCollection, not {type(bags).__name__}"
            )
        if bags._is_weighted is False:
            raise InvalidInput("PositionWeighted cannot wrap a collection with is_weighted=False")
        known = [key for config in bags.embedding_bag_configs() for key in config.feature_names]
        if not isinstance(max_lengths, Mapping) or not max_lengths or max_lengths.keys() - known:
            raise InvalidInput(
                f"max_lengths must give lengths for some of {known}, not be {max_lengths!r}"
            )
        self.bags = bags
        self.max_lengths = {
            key: integer(length, f"the maximum length of feature {key!r}", 1)
            for key, length in max_lengths.items()
        }
        self.position_weights = _ByFeature(self.max_lengths)

    def embedding_bag_configs(self) -> list[Any]:
        return self.bags.embedding_bag_configs()

    def reset_parameters(self) -> None:
        for weights in self.position_weights.parameters():
            nn.init.ones_(weights)

    @not_compiled
    def forward(self, batch: Any, features: Sequence[str] | None = None) -> Any:
        return pool(batch, *self._calls(batch, features))

    def _calls(self, batch: Any, features: Sequence[str] | None = None) -> list[PlannedLookup]:
        inputs = inputs_for(wanted := self.bags._wanted(features), batch)
        check_lengths(inputs, self.max_lengths)
        return [PlannedLookup(wanted, Request(replace(inputs, weights=self._weights(inputs))))]

    def _weights(self, inputs: Inputs) -> torch.Tensor:
        """One gather from all the vectors, so that each gets a gradient, as DDP expects."""
        vectors = [self.position_weights[key] for key in self.max_lengths]
        starts = offsets_of(np.array([1, *map(len, vectors)]))[1:]
        positions, edges = positions_in_bags(inputs.offsets), inputs.id_edges()
        spans = dict(zip(inputs.keys, map(slice, edges, edges[1:])))
        index = np.zeros(len(positions), np.int64)
        for key, start in zip(self.max_lengths, starts):
            span = spans.get(key, slice(0))
            index[span] = start + positions[span]
        joined = torch.cat([vectors[0].new_ones(1), *vectors])
        return joined.index_select(0, torch.from_numpy(index).to(joined.device))
