"""The optimizers that shards apply, and the torch optimizer that drives them."""

from typing import TYPE_CHECKING, Any

from .rules import (
    FTRL,
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    PartialRowWiseAdam,
    PartialRowWiseLAMB,
    RowWiseAdagrad,
)

if TYPE_CHECKING:
    from .sparse import SparseOptimizer, clip_grad_norm_

__all__ = [
    "FTRL",
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "PartialRowWiseAdam",
    "PartialRowWiseLAMB",
    "RowWiseAdagrad",
    "SparseOptimizer",
    "clip_grad_norm_",
]


def __getattr__(name: str) -> Any:
    # These two build on the modules, which build on the rules.
    if name in __all__:
        from . import sparse

        return getattr(sparse, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
