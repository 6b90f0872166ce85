"""The kernels in plain torch: slow, and easy to check by eye. Tests compare the others to them."""

from rowbank_kernels.reference.kernels import ReferenceKernels

__all__ = ["ReferenceKernels"]
