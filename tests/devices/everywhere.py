"""What `make test-doubles` changes in the trainer's process, for suites unaware of it."""

import functools
import sys
from types import SimpleNamespace

import torch
from torch.utils._device import _device_constructors

from rowbank.exchange import device_transfer as transfer
from rowbank.exchange import gradients, lookup
from tests.devices.stand_in import STREAMS

FACTORIES = ("empty", "zeros", "ones", "full", "arange", "tensor", "as_tensor", "sparse_coo_tensor")


def pool_as_on_a_gpu(patch):
    """The host's tensors take the way of a GPU's: through the transfer, and pooled by torch."""
    own = transfer.DeviceTransfer(torch.device("cpu"), SimpleNamespace(**STREAMS))
    patch.setattr(transfer, "pinned", lambda words: torch.empty(words, device="cpu"))
    patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    for module in (gradients, lookup):
        patch.setattr(module, "conveyor_to", lambda device: own)


def default_to_no_device(patch):
    """For rowbank's own code, the default device is one that holds no data."""

    def wrapped(factory):
        @functools.wraps(factory)
        def make(*args, **kwargs):
            caller = sys._getframe(1).f_globals["__name__"]
            # Position weights are dense parameters, which belong on the default device.
            if caller.startswith("rowbank.") and caller != "rowbank.modules.position":
                kwargs.setdefault("device", "meta")
            return factory(*args, **kwargs)

        return make

    _device_constructors()  # Torch notes these once, and `with torch.device` needs the real ones.
    for name in FACTORIES:
        patch.setattr(torch, name, wrapped(getattr(torch, name)))
