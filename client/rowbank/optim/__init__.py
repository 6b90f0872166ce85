"""The optimizers that shards apply, and the torch optimizer that drives them."""

from ..tables.update_rules import (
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
from .clipping import clip_grad_norm_
from .sparse import SparseOptimizer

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
