"""What takes the place of TorchRec's collection with feature processors."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rowbank_proto.errors import Error

from ..exchange.inputs import read_batch
from ..exchange.lookup import Request
from ..modules.position import check_lengths
from ..torch_private import not_compiled
from .torchrec_collections import OffloadedBags


class ProcessedBags(nn.Module):
    """A FeatureProcessedEmbeddingBagCollection that, unlike TorchRec's, keeps a variable batch."""

    def __init__(self, original: Any, bags: OffloadedBags) -> None:
        super().__init__()
        self._embedding_bag_collection = bags
        self._feature_processors: Any = original._feature_processors
        for module in self._feature_processors.modules():
            if _positions_of(module) is not None and any(p.is_meta for p in module.parameters()):
                module.to_empty(device=bags.device).reset_parameters()

    def is_weighted(self) -> bool:
        return True

    @not_compiled
    def forward(self, features: Any) -> Any:
        self._wrapped._refuse_tracing()
        return self._embedding_bag_collection(self._processed(features))

    @property
    def _wrapped(self) -> OffloadedBags:
        return self._embedding_bag_collection

    def _request(self, features: Any) -> Request:
        processors = self._feature_processors
        modules = processors.values() if isinstance(processors, nn.ModuleDict) else [processors]
        if any(_positions_of(module) is None for module in modules):
            raise Error("a feature processor may have state, so it is not run ahead of its turn")
        return self._wrapped._request(self._processed(features))

    def _processed(self, batch: Any) -> Any:
        types: Any = sys.modules["torchrec.sparse.jagged_tensor"]
        inputs, processors = read_batch(batch), self._feature_processors
        inverse, variable = batch.inverse_indices_or_none(), batch.variable_stride_per_key()

        def keyed(keys: Sequence[str], **tensors: Any) -> Any:
            strides = [[int(inputs.strides[inputs.place_of(key)])] for key in keys]
            return types.KeyedJaggedTensor(
                list(keys),
                stride_per_key_per_rank=strides if variable else None,
                inverse_indices=inverse,
                **tensors,
            )

        if not isinstance(batch, types.KeyedJaggedTensor):
            weights = batch.weights_or_none()
            batch = keyed(
                inputs.keys, values=batch.values(), lengths=batch.lengths(), weights=weights
            )
        if not isinstance(processors, nn.ModuleDict):
            check_lengths(inputs, _positions_of(processors) or {})
            out = processors(batch)
            return keyed(
                out.keys(), values=out.values(), lengths=out.lengths(), weights=out.weights()
            )
        parts = []
        for key, processor in processors.items():
            inputs.place_of(key)  # Raises, by name, if the batch lacks it.
            check_lengths(inputs, _positions_of(processor, key) or {})
            parts.append(processor(batch[key]))  # Its `to_dict` fails on an empty batch.
        return keyed(
            list(processors),
            values=torch.cat([part.values() for part in parts]),
            lengths=torch.cat([part.lengths() for part in parts]),
            weights=torch.cat([part.weights() for part in parts]),
        )


def _positions_of(processor: Any, key: str = "") -> dict[str, int] | None:
    """If it is one of TorchRec's position weighters: how many positions it has, by feature."""
    kinds: Any = sys.modules["torchrec.modules.feature_processor_"]
    if type(processor) is kinds.PositionWeightedModuleCollection:
        return processor.max_feature_lengths
    if type(processor) is kinds.PositionWeightedModule:
        return {key: len(processor.position_weight)}
    return None


def position_weights_of(processors: Any) -> dict[str, Any] | None:
    """Each feature's vector, if TorchRec's position weighters are all the processors there are."""
    if not isinstance(processors, nn.ModuleDict):
        return None if _positions_of(processors) is None else dict(processors.position_weights)
    if any(_positions_of(own) is None for own in processors.values()):
        return None
    return {key: own.position_weight for key, own in processors.items()}
