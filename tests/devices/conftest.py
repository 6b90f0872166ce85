import pytest
import torch

from tests.devices import stand_in


@pytest.fixture(scope="module")
def device():
    return torch.device("cuda", 0) if stand_in.ON_GPU else stand_in.install()[0]
