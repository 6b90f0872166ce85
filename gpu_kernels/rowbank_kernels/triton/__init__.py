"""The kernels for GPUs.

`lookup`, `update` and `copy` hold the device code, built from `tiles`, `records` and `rules`.
`launches` turns a call into launches, `popular` divides long sums among programs, and `memory`
and `pinned` move arguments to the device.
"""

from .kernels import TritonKernels

__all__ = ["TritonKernels"]
