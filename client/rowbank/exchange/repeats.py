"""Finding a large batch's repeated ids on the GPU that they came from."""

import numpy as np
import torch
from numpy.typing import NDArray

from .device_transfer import conveyor_to
from .inputs import Inputs

_LEAST_IDS = 1 << 16  # The host numbers fewer in the time that a second wait for the device takes.
_UNKNOWN = np.empty(0, np.int32)


def find_repeats(inputs: Inputs) -> NDArray[np.int32]:
    """Each id's distance from its first place under its key, or nothing if the host is to look.

    The ids are sent again, since the host may have changed the batch, as by dropping padding.
    """
    is_wanted = inputs.ids_device is not None and len(inputs.values) >= _LEAST_IDS
    if not (transfer := conveyor_to(inputs.ids_device) if is_wanted else None):
        return _UNKNOWN
    ids, edges = transfer.upload([[inputs.values], [inputs.id_edges()]]).tensors()
    ids, order = ids.sort(stable=True)
    keys = torch.searchsorted(edges, order, right=True)
    is_new = (ids != ids.roll(1)) | (keys != keys.roll(1))
    numbers = is_new.cumsum(0)
    distances = order - order.index_select(0, torch.searchsorted(numbers, numbers))
    repeats = torch.empty_like(order, dtype=torch.int32).index_copy_(0, order, distances.int())
    return transfer.download(repeats.view(torch.float32)).array().view(np.int32)
