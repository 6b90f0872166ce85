from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RowType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FP32: _ClassVar[RowType]
    FP16: _ClassVar[RowType]
    BF16: _ClassVar[RowType]
FP32: RowType
FP16: RowType
BF16: RowType

class Optimizer(_message.Message):
    __slots__ = ("rule", "settings")
    class Rule(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SGD: _ClassVar[Optimizer.Rule]
        ADAGRAD: _ClassVar[Optimizer.Rule]
        ROWWISE_ADAGRAD: _ClassVar[Optimizer.Rule]
        ADAM: _ClassVar[Optimizer.Rule]
        PARTIAL_ROWWISE_ADAM: _ClassVar[Optimizer.Rule]
        LAMB: _ClassVar[Optimizer.Rule]
        PARTIAL_ROWWISE_LAMB: _ClassVar[Optimizer.Rule]
        LARS: _ClassVar[Optimizer.Rule]
        FTRL: _ClassVar[Optimizer.Rule]
        MOMENTUM: _ClassVar[Optimizer.Rule]
        AMSGRAD: _ClassVar[Optimizer.Rule]
        RMSPROP: _ClassVar[Optimizer.Rule]
        RMSPROP_MOMENTUM: _ClassVar[Optimizer.Rule]
        RMSPROP_CENTERED: _ClassVar[Optimizer.Rule]
    SGD: Optimizer.Rule
    ADAGRAD: Optimizer.Rule
    ROWWISE_ADAGRAD: Optimizer.Rule
    ADAM: Optimizer.Rule
    PARTIAL_ROWWISE_ADAM: Optimizer.Rule
    LAMB: Optimizer.Rule
    PARTIAL_ROWWISE_LAMB: Optimizer.Rule
    LARS: Optimizer.Rule
    FTRL: Optimizer.Rule
    MOMENTUM: Optimizer.Rule
    AMSGRAD: Optimizer.Rule
    RMSPROP: Optimizer.Rule
    RMSPROP_MOMENTUM: Optimizer.Rule
    RMSPROP_CENTERED: Optimizer.Rule
    RULE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    rule: Optimizer.Rule
    settings: str
    def __init__(self, rule: _Optional[_Union[Optimizer.Rule, str]] = ..., settings: _Optional[str] = ...) -> None: ...

class Initialiser(_message.Message):
    __slots__ = ("kind", "a", "b")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNIFORM: _ClassVar[Initialiser.Kind]
        NORMAL: _ClassVar[Initialiser.Kind]
        CONSTANT: _ClassVar[Initialiser.Kind]
    UNIFORM: Initialiser.Kind
    NORMAL: Initialiser.Kind
    CONSTANT: Initialiser.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    A_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    kind: Initialiser.Kind
    a: float
    b: float
    def __init__(self, kind: _Optional[_Union[Initialiser.Kind, str]] = ..., a: _Optional[float] = ..., b: _Optional[float] = ...) -> None: ...

class TableSpec(_message.Message):
    __slots__ = ("name", "dim", "num_embeddings", "row_type", "optimizer", "init", "seed", "padding_id", "resident", "admit_after", "expire_after_steps", "max_rows", "feature_names", "pooling", "frozen", "sharding")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    NUM_EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    ROW_TYPE_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PADDING_ID_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    ADMIT_AFTER_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_AFTER_STEPS_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    FEATURE_NAMES_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    name: str
    dim: int
    num_embeddings: int
    row_type: RowType
    optimizer: Optimizer
    init: Initialiser
    seed: int
    padding_id: int
    resident: bool
    admit_after: int
    expire_after_steps: int
    max_rows: int
    feature_names: _containers.RepeatedScalarFieldContainer[str]
    pooling: str
    frozen: bool
    sharding: str
    def __init__(self, name: _Optional[str] = ..., dim: _Optional[int] = ..., num_embeddings: _Optional[int] = ..., row_type: _Optional[_Union[RowType, str]] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., init: _Optional[_Union[Initialiser, _Mapping]] = ..., seed: _Optional[int] = ..., padding_id: _Optional[int] = ..., resident: bool = ..., admit_after: _Optional[int] = ..., expire_after_steps: _Optional[int] = ..., max_rows: _Optional[int] = ..., feature_names: _Optional[_Iterable[str]] = ..., pooling: _Optional[str] = ..., frozen: bool = ..., sharding: _Optional[str] = ...) -> None: ...

class Cell(_message.Message):
    __slots__ = ("shard", "column_start", "column_end", "bucket_start", "bucket_end", "handle")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    COLUMN_START_FIELD_NUMBER: _ClassVar[int]
    COLUMN_END_FIELD_NUMBER: _ClassVar[int]
    BUCKET_START_FIELD_NUMBER: _ClassVar[int]
    BUCKET_END_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    shard: str
    column_start: int
    column_end: int
    bucket_start: int
    bucket_end: int
    handle: int
    def __init__(self, shard: _Optional[str] = ..., column_start: _Optional[int] = ..., column_end: _Optional[int] = ..., bucket_start: _Optional[int] = ..., bucket_end: _Optional[int] = ..., handle: _Optional[int] = ...) -> None: ...

class Bookmark(_message.Message):
    __slots__ = ("namespace", "generation", "positions", "serial", "slice", "after", "time", "latest_step", "with_state", "step")
    class Place(_message.Message):
        __slots__ = ("boot", "sequence")
        BOOT_FIELD_NUMBER: _ClassVar[int]
        SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        boot: int
        sequence: int
        def __init__(self, boot: _Optional[int] = ..., sequence: _Optional[int] = ...) -> None: ...
    class PositionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Bookmark.Place
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Bookmark.Place, _Mapping]] = ...) -> None: ...
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    LATEST_STEP_FIELD_NUMBER: _ClassVar[int]
    WITH_STATE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    generation: int
    positions: _containers.MessageMap[str, Bookmark.Place]
    serial: int
    slice: int
    after: int
    time: float
    latest_step: int
    with_state: bool
    step: int
    def __init__(self, namespace: _Optional[str] = ..., generation: _Optional[int] = ..., positions: _Optional[_Mapping[str, Bookmark.Place]] = ..., serial: _Optional[int] = ..., slice: _Optional[int] = ..., after: _Optional[int] = ..., time: _Optional[float] = ..., latest_step: _Optional[int] = ..., with_state: bool = ..., step: _Optional[int] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("spec", "generation", "lineage", "cells", "shards", "hash_version", "optimizer_start", "origin", "epoch", "job", "opening", "grown_in", "patches", "last_patch", "bookmark", "moves", "destination", "confirmed", "resets", "has_history", "drifts", "rewinds", "unsaved", "seeded")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    CELLS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    HASH_VERSION_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_START_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    GROWN_IN_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    LAST_PATCH_FIELD_NUMBER: _ClassVar[int]
    BOOKMARK_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    RESETS_FIELD_NUMBER: _ClassVar[int]
    HAS_HISTORY_FIELD_NUMBER: _ClassVar[int]
    DRIFTS_FIELD_NUMBER: _ClassVar[int]
    REWINDS_FIELD_NUMBER: _ClassVar[int]
    UNSAVED_FIELD_NUMBER: _ClassVar[int]
    SEEDED_FIELD_NUMBER: _ClassVar[int]
    spec: TableSpec
    generation: int
    lineage: int
    cells: _containers.RepeatedCompositeFieldContainer[Cell]
    shards: _containers.RepeatedScalarFieldContainer[str]
    hash_version: int
    optimizer_start: int
    origin: str
    epoch: int
    job: str
    opening: int
    grown_in: int
    patches: int
    last_patch: int
    bookmark: Bookmark
    moves: int
    destination: _containers.RepeatedCompositeFieldContainer[Cell]
    confirmed: float
    resets: int
    has_history: bool
    drifts: bool
    rewinds: bool
    unsaved: bool
    seeded: bool
    def __init__(self, spec: _Optional[_Union[TableSpec, _Mapping]] = ..., generation: _Optional[int] = ..., lineage: _Optional[int] = ..., cells: _Optional[_Iterable[_Union[Cell, _Mapping]]] = ..., shards: _Optional[_Iterable[str]] = ..., hash_version: _Optional[int] = ..., optimizer_start: _Optional[int] = ..., origin: _Optional[str] = ..., epoch: _Optional[int] = ..., job: _Optional[str] = ..., opening: _Optional[int] = ..., grown_in: _Optional[int] = ..., patches: _Optional[int] = ..., last_patch: _Optional[int] = ..., bookmark: _Optional[_Union[Bookmark, _Mapping]] = ..., moves: _Optional[int] = ..., destination: _Optional[_Iterable[_Union[Cell, _Mapping]]] = ..., confirmed: _Optional[float] = ..., resets: _Optional[int] = ..., has_history: bool = ..., drifts: bool = ..., rewinds: bool = ..., unsaved: bool = ..., seeded: bool = ...) -> None: ...
