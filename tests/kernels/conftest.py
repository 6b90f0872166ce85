import pytest
import torch

from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_kernels.triton import TritonKernels
from rowbank_kernels.triton.kernels import INTERPRETED
from tests.kernels.cases import ON_GPU


@pytest.fixture(scope="session")
def triton_kernels():
    if not ON_GPU:
        return TritonKernels("cpu")
    assert torch.cuda.is_available(), "ROWBANK_TEST_DEVICE=cuda, but torch finds no GPU"
    assert not INTERPRETED, "ROWBANK_TEST_DEVICE=cuda, but TRITON_INTERPRET is set"
    return TritonKernels("cuda:0")


@pytest.fixture(scope="session", params=["numba", "triton"])
def kernels(request):
    return CpuKernels() if request.param == "numba" else request.getfixturevalue("triton_kernels")
