"""Numba code. Importing a module here compiles it, or loads it from the cache on disk."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backend import CpuKernels

__all__ = ["CpuKernels"]


def __getattr__(name: str) -> Any:
    # Trainers use the routing kernels alone, and should not wait for the server's to compile.
    if name == "CpuKernels":
        from .backend import CpuKernels

        return CpuKernels
    raise AttributeError(name)
