"""The kernels for GPUs.

`lookup`, `update` and `copy` hold the device code, built from `tiles`, `records` and `rules`.
`plan` turns a call into launches, and `memory` moves their arguments to the device.
"""

from rowbank_kernels.triton.kernels import TritonKernels

__all__ = ["TritonKernels"]
