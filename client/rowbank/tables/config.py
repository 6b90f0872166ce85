"""`rb.Table`, and its translation to and from the spec that shards store."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from rowbank_proto import limits
from rowbank_proto.errors import InvalidInput
from rowbank_proto.specs import check_name, check_spec
from rowbank_proto.v1 import table_pb2

from .. import sharding as shardings
from ..init import Constant, Initialiser, Normal, Uniform
from ..utils.checks import ROW_TYPES, integer, one_of
from .update_rules import BY_RULE, SGD, Optimizer, check_optimizer

_INITIALISERS = (Uniform, Normal, Constant)  # In the order of their kinds.


@dataclass(frozen=True)
class Table:
    """The description of an embedding table. docs/api.md explains every setting."""

    name: str
    embedding_dim: int
    feature_names: Sequence[str] = ()  # The table's name, if empty.
    num_embeddings: int | None = None  # None: every 64-bit id has a row of its own.
    _: KW_ONLY
    pooling: str = "sum"
    dtype: torch.dtype = torch.float32
    sharding: shardings.Sharding | None = None  # None: planned.
    optimizer: Optimizer | None = None  # None: the module's.
    init: Initialiser | None = None  # None: uniform within 1/sqrt(num_embeddings or embedding_dim).
    seed: int = 0
    frozen: bool = False
    resident: bool = False  # Never leaves the hot tier.
    admit_after: int = 1  # Steps that must train on an id before it gets a row.
    expire_after_steps: int | None = None
    max_rows: int | None = None  # Beyond about this many, the least recently trained expire.

    def __post_init__(self) -> None:
        check_name(self.name, "table name")
        of = f"of table {self.name!r}"
        names = self.feature_names or [self.name]
        if isinstance(names, str) or not isinstance(names, Sequence):
            raise InvalidInput(f"feature_names {of} must be a list of names, not {names!r}")
        for name in names:
            check_name(name, f"feature name {of}")
        if len(set(names)) < len(names):
            raise InvalidInput(f"feature_names {of} has a name twice: {names!r}")
        object.__setattr__(self, "feature_names", list(names))
        for name, low, high, optional in (
            ("embedding_dim", 1, limits.MAX_DIM, False),
            ("num_embeddings", 1, 2**63 - 1, True),
            ("seed", -(2**63), 2**63 - 1, False),
            ("admit_after", 1, limits.MAX_ADMIT_AFTER, False),
            ("expire_after_steps", 1, limits.MAX_STEP, True),
            ("max_rows", 1, 2**63 - 1, True),
        ):
            if (value := getattr(self, name)) is not None or not optional:
                object.__setattr__(self, name, integer(value, f"{name} {of}", low, high))
        one_of(self.pooling, f"pooling {of}", "sum", "mean")
        one_of(self.frozen, f"frozen {of}", True, False)
        one_of(self.resident, f"resident {of}", True, False)
        one_of(self.dtype, f"dtype {of}", *ROW_TYPES)
        for name, kind, module in (
            ("sharding", shardings.Sharding, "rb.sharding"),
            ("init", Initialiser, "rb.init"),
        ):
            if not isinstance(value := getattr(self, name), kind | None):
                raise InvalidInput(f"{name} {of} must be one of {module}'s, not {value!r}")
        if self.optimizer is not None:
            check_optimizer(self.optimizer, f"the optimizer {of}")


def optimizer_spec(optimizer: Optimizer) -> table_pb2.Optimizer:
    return table_pb2.Optimizer(rule=optimizer.rule.name, settings=json.dumps(optimizer.settings()))


def init_spec(init: Initialiser) -> table_pb2.Initialiser:
    a, b = (*map(float, dataclasses.astuple(init)), 0.0)[:2]
    return table_pb2.Initialiser(kind=_INITIALISERS.index(type(init)), a=a, b=b)  # type: ignore[arg-type]


def stored_optimizer(spec: table_pb2.TableSpec) -> Optimizer:
    return BY_RULE[spec.optimizer.rule](**json.loads(spec.optimizer.settings or "{}"))


def sharding_text(sharding: shardings.Sharding | None) -> str:
    return json.dumps({"type": type(sharding).__name__, **vars(sharding)}) if sharding else ""


def stored_sharding(spec: table_pb2.TableSpec) -> shardings.Sharding | None:
    if not spec.sharding:
        return None
    settings = json.loads(spec.sharding)
    kinds = {kind.__name__: kind for kind in shardings.Sharding.__subclasses__()}
    one_of(name := settings.pop("type"), "a sharding", *shardings.__all__)
    return kinds[name](**settings)


def to_spec(table: Table, padding_id: int | None = None) -> table_pb2.TableSpec:
    bound = 1 / math.sqrt(table.num_embeddings or table.embedding_dim)
    init = table.init or Uniform(-bound, bound)
    spec = table_pb2.TableSpec(
        name=table.name,
        dim=table.embedding_dim,
        num_embeddings=table.num_embeddings,
        row_type=table_pb2.RowType.Name(ROW_TYPES.index(table.dtype)),
        optimizer=optimizer_spec(table.optimizer or SGD()),
        seed=table.seed,
        padding_id=padding_id,
        resident=bool(table.resident),
        admit_after=table.admit_after,
        expire_after_steps=table.expire_after_steps,
        max_rows=table.max_rows,
        feature_names=table.feature_names,
        pooling=table.pooling,
        frozen=bool(table.frozen),
    )
    spec.init.CopyFrom(init_spec(init))
    spec.sharding = sharding_text(table.sharding)
    check_spec(spec)
    return spec


def from_spec(spec: table_pb2.TableSpec) -> Table:
    kind = _INITIALISERS[spec.init.kind]
    return Table(
        spec.name,
        spec.dim,
        list(spec.feature_names),
        spec.num_embeddings or None,
        pooling=spec.pooling or "sum",
        dtype=ROW_TYPES[spec.row_type],
        sharding=stored_sharding(spec),
        optimizer=stored_optimizer(spec),
        init=kind(*(spec.init.a, spec.init.b)[: len(dataclasses.fields(kind))]),
        seed=spec.seed,
        frozen=spec.frozen,
        resident=spec.resident,
        admit_after=spec.admit_after,
        expire_after_steps=spec.expire_after_steps or None,
        max_rows=spec.max_rows or None,
    )
