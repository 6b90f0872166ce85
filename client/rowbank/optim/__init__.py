"""The optimizers that shards apply, and the torch optimizer that drives them."""

from ..update_rules import (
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
