"""Embedding tables for PyTorch that live on shard servers. docs/api.md describes every name."""

import os

# gRPC's fork handlers can hang or crash DataLoader workers. Without them a child is safe as long
# as it leaves gRPC alone, which connections see to.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from rowbank_proto.errors import (
    AccessDenied,
    CheckpointError,
    DataLost,
    Error,
    Fenced,
    InvalidInput,
    NonFiniteGradient,
    RankLost,
    ShardUnavailable,
    StorageError,
    TableNotFound,
)
from rowbank_proto.network import tune_allocator

from . import init, optim, sharding
from .checkpoint.dense import dense_state_dict, load_dense_state_dict
from .checkpoint.extra import read_extra
from .cluster.connecting import Cluster, connect
from .cluster.local import local_cluster
from .exchange.batch import JaggedBatch
from .modules.collections import EmbeddingBagCollection, EmbeddingCollection
from .modules.embeddings import Embedding, EmbeddingBag
from .modules.position import PositionWeighted
from .modules.prefetching import prefetch, prefetch_rows
from .net.tls import TLS
from .offloading import localize, offload
from .tables.config import Table
from .tables.hashing import hash_ids

__all__ = [
    "TLS",
    "AccessDenied",
    "CheckpointError",
    "Cluster",
    "DataLost",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Error",
    "Fenced",
    "InvalidInput",
    "JaggedBatch",
    "NonFiniteGradient",
    "PositionWeighted",
    "RankLost",
    "ShardUnavailable",
    "StorageError",
    "Table",
    "TableNotFound",
    "connect",
    "dense_state_dict",
    "hash_ids",
    "init",
    "load_dense_state_dict",
    "local_cluster",
    "localize",
    "offload",
    "optim",
    "prefetch",
    "prefetch_rows",
    "read_extra",
    "sharding",
    "tune_allocator",
]
