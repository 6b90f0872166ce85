"""Choosing the device and its kernels."""

import ctypes
import logging
import os
import re
from importlib.util import find_spec

from rowbank_kernels.interface import Kernels
from rowbank_proto.errors import InvalidInput

log = logging.getLogger(__name__)


def _count_gpus() -> int:
    try:  # Spares a machine with no driver the seconds and memory of importing torch.
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def choose_device(device: str, kernels: str) -> tuple[str, str]:
    """Check --device and --kernels, and replace `auto` in either with a real choice."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)
    if not match:
        raise InvalidInput(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}")
    why = None
    if device == "auto":
        gpus = 0 if kernels == "numba" else _count_gpus()
        device = "cuda:0" if gpus else "cpu"
        why = "--kernels is numba" if kernels == "numba" else f"torch finds {gpus} GPUs"
    elif device != "cpu":
        index, gpus = int(match[1] or 0), _count_gpus()
        if index >= gpus:
            raise InvalidInput(
                f"--device {device} needs a GPU that is not here: torch finds {gpus};"
                " check the driver and the CUDA build of torch, or use --device cpu"
            )
        if kernels == "numba":
            raise InvalidInput("--kernels numba runs only on --device cpu")
        device = f"cuda:{index}"
    if kernels == "auto":
        kernels = "numba" if device == "cpu" else "triton"
    if kernels == "triton" and not find_spec("triton"):
        raise InvalidInput("the Triton kernels need the triton package; pip install triton")
    if why:
        log.info("--device auto chose %s: %s", device, why)
    return device, kernels


def load_kernels(device: str, kernels: str, threads: int = 1) -> Kernels:
    if kernels == "numba":
        from rowbank_kernels.cpu.backend import CpuKernels

        return CpuKernels(threads)
    if device == "cpu":
        log.warning("Triton kernels on the CPU run in an interpreter, which is only for testing")
        os.environ["TRITON_INTERPRET"] = "1"
    from rowbank_kernels.triton import TritonKernels

    return TritonKernels(device)


def arithmetic_of(device: str, work_bytes: int | None) -> str:
    """What the last bits of an update depend on, besides the release and the kernels."""
    if device == "cpu":
        from llvmlite.binding import get_host_cpu_name

        return f"the processor {get_host_cpu_name()}"
    import torch

    return f"the GPU {torch.cuda.get_device_name(device)} with --work-memory {work_bytes or 'auto'}"
