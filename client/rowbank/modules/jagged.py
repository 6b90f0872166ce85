"""Looking up a batch of many features, for rowbank's collections and for TorchRec's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rowbank_proto.errors import InvalidInput

from ..exchange.inputs import Inputs, check_weights, offsets_of, read_batch
from ..exchange.lookup import Request
from ..parameters.lookups import PlannedLookup, Wanted, output_device
from ..portable.outputs import jagged_output, pooled_output
from ..utils.tracing import refuse_tracing


def inputs_for(wanted: Sequence[Wanted], batch: Any) -> Inputs:
    """The batch, with the device on which its output belongs."""
    refuse_tracing(wanted[0].table.name)
    inputs = read_batch(batch)
    device = output_device(wanted[0].table, inputs)
    return inputs if device == inputs.device else replace(inputs, device=device)


def bags_call(wanted: Sequence[Wanted], batch: Any, is_weighted: bool | None) -> PlannedLookup:
    """Weights are required if `is_weighted`, ignored if it is False, and otherwise optional."""
    inputs = inputs_for(wanted, batch)
    if is_weighted and inputs.weights is None:
        raise InvalidInput(f"features {list(inputs.keys[:8])} need weights, and have none")
    if inputs.weights is not None and is_weighted is False:
        inputs = replace(inputs, weights=None)
    elif inputs.weights is not None:
        check_weights(inputs.weights, len(inputs.values))
    return PlannedLookup(wanted, Request(inputs))


def pool(batch: Any, call: PlannedLookup) -> Any:
    lookup, out = call.run()
    layout, bags = lookup.route.layout, lookup.route.shape.bags.tolist()
    return pooled_output(batch, layout.names, layout.widths, out, bags)


def rows_call(wanted: Sequence[Wanted], inputs: Inputs) -> PlannedLookup:
    return PlannedLookup(wanted, Request(inputs.one_id_a_bag(), blocks=True))


def sequences(
    wanted: Sequence[Wanted], batch: Any, inputs: Inputs, need_indices: bool
) -> dict[str, Any]:
    """A row for each id, by feature."""
    lookup, out = rows_call(wanted, inputs).run()
    layout, outputs = lookup.route.layout, {}
    blocks = out.split((lookup.route.shape.bags * layout.dims).tolist())
    lengths = torch.from_numpy(np.diff(inputs.offsets))
    lengths = lengths.to(inputs.device, batch.lengths().dtype, non_blocking=True)
    bag_edges, id_edges = offsets_of(inputs.strides), inputs.id_edges()
    for one, block, place in zip(wanted, blocks, layout.places(inputs.keys).tolist()):
        ids = None
        if need_indices:
            own = torch.from_numpy(inputs.values[id_edges[place] : id_edges[place + 1]].copy())
            ids = own.to(inputs.device, batch.values().dtype)
        own_lengths = lengths[bag_edges[place] : bag_edges[place + 1]]
        outputs[one.name] = jagged_output(batch, block.view(-1, one.table.dim), own_lengths, ids)
    return outputs
