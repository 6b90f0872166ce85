"""Stochastic rounding, as `Kernels.update` defines it. Unsigned 32-bit values are held in int64."""

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF


def mix32(x: Tensor) -> Tensor:
    x = x ^ (x >> 16)
    x = (x * 0x7FEB352D) & _LOW_32
    x = x ^ (x >> 15)
    x = (x * 0x846CA68B) & _LOW_32  # May wrap in int64, which leaves the low bits right.
    return x ^ (x >> 16)


def random_bits(noise: int, dim: int) -> Tensor:
    return mix32((noise + torch.arange(dim) * 0x9E3779B9) & _LOW_32)


def round_stochastically(weights: Tensor, dtype: torch.dtype, noise: int) -> Tensor:
    """Round one FP32 row to `torch.float16` or `torch.bfloat16`."""
    bits = random_bits(noise, len(weights))
    magnitude = weights.abs()
    pattern = magnitude.view(torch.int32).long()
    if dtype == torch.bfloat16:
        rounded = _from_pattern((pattern + (bits >> 16)).clamp(max=0x7F7F0000) & 0xFFFF0000)
    else:
        normal = _from_pattern((pattern + (bits >> 19)).clamp(max=0x477FE000) & 0xFFFFE000)
        subnormal = (((magnitude * 2.0**37).long() + (bits >> 19)) >> 13) * 2.0**-24
        rounded = torch.where(magnitude < 2.0**-14, subnormal, normal)
    return rounded.copysign(weights).to(dtype)


def _from_pattern(pattern: Tensor) -> Tensor:
    return pattern.int().view(torch.float32)
