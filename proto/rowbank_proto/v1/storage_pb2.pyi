from rowbank_proto.v1 import shard_pb2 as _shard_pb2
from rowbank_proto.v1 import table_pb2 as _table_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StoredCell(_message.Message):
    __slots__ = ("number", "handle", "step", "horizon", "rows", "spilled", "created", "published", "deleted", "forgotten", "loaded", "strays", "settings", "earlier", "ages")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SPILLED_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    STRAYS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    AGES_FIELD_NUMBER: _ClassVar[int]
    number: int
    handle: int
    step: int
    horizon: int
    rows: int
    spilled: bool
    created: int
    published: int
    deleted: int
    forgotten: int
    loaded: int
    strays: int
    settings: int
    earlier: _containers.RepeatedCompositeFieldContainer[StoredRule]
    ages: bytes
    def __init__(self, number: _Optional[int] = ..., handle: _Optional[int] = ..., step: _Optional[int] = ..., horizon: _Optional[int] = ..., rows: _Optional[int] = ..., spilled: bool = ..., created: _Optional[int] = ..., published: _Optional[int] = ..., deleted: _Optional[int] = ..., forgotten: _Optional[int] = ..., loaded: _Optional[int] = ..., strays: _Optional[int] = ..., settings: _Optional[int] = ..., earlier: _Optional[_Iterable[_Union[StoredRule, _Mapping]]] = ..., ages: _Optional[bytes] = ...) -> None: ...

class StoredRule(_message.Message):
    __slots__ = ("until", "settings")
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    until: int
    settings: int
    def __init__(self, until: _Optional[int] = ..., settings: _Optional[int] = ...) -> None: ...

class StoredHistory(_message.Message):
    __slots__ = ("rule", "step", "changes")
    RULE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    rule: _table_pb2.Optimizer.Rule
    step: int
    changes: bytes
    def __init__(self, rule: _Optional[_Union[_table_pb2.Optimizer.Rule, str]] = ..., step: _Optional[int] = ..., changes: _Optional[bytes] = ...) -> None: ...

class StoredTable(_message.Message):
    __slots__ = ("table", "hidden", "rolled_back", "cells")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    ROLLED_BACK_FIELD_NUMBER: _ClassVar[int]
    CELLS_FIELD_NUMBER: _ClassVar[int]
    table: _table_pb2.Table
    hidden: bool
    rolled_back: bool
    cells: _containers.RepeatedCompositeFieldContainer[StoredCell]
    def __init__(self, table: _Optional[_Union[_table_pb2.Table, _Mapping]] = ..., hidden: bool = ..., rolled_back: bool = ..., cells: _Optional[_Iterable[_Union[StoredCell, _Mapping]]] = ...) -> None: ...

class StoredSession(_message.Message):
    __slots__ = ("name", "epoch", "step", "world", "left", "last", "last_verdict")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WORLD_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    LAST_VERDICT_FIELD_NUMBER: _ClassVar[int]
    name: str
    epoch: int
    step: int
    world: int
    left: _containers.RepeatedScalarFieldContainer[int]
    last: _shard_pb2.FinishRequest
    last_verdict: _shard_pb2.Verdict
    def __init__(self, name: _Optional[str] = ..., epoch: _Optional[int] = ..., step: _Optional[int] = ..., world: _Optional[int] = ..., left: _Optional[_Iterable[int]] = ..., last: _Optional[_Union[_shard_pb2.FinishRequest, _Mapping]] = ..., last_verdict: _Optional[_Union[_shard_pb2.Verdict, _Mapping]] = ...) -> None: ...

class StoredWriter(_message.Message):
    __slots__ = ("client", "number")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    client: str
    number: int
    def __init__(self, client: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class StoredNamespace(_message.Message):
    __slots__ = ("name", "epoch", "job", "fenced", "tables", "sessions", "writers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    FENCED_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    epoch: int
    job: str
    fenced: _containers.RepeatedScalarFieldContainer[str]
    tables: _containers.RepeatedCompositeFieldContainer[StoredTable]
    sessions: _containers.RepeatedCompositeFieldContainer[StoredSession]
    writers: _containers.RepeatedCompositeFieldContainer[StoredWriter]
    def __init__(self, name: _Optional[str] = ..., epoch: _Optional[int] = ..., job: _Optional[str] = ..., fenced: _Optional[_Iterable[str]] = ..., tables: _Optional[_Iterable[_Union[StoredTable, _Mapping]]] = ..., sessions: _Optional[_Iterable[_Union[StoredSession, _Mapping]]] = ..., writers: _Optional[_Iterable[_Union[StoredWriter, _Mapping]]] = ...) -> None: ...

class StoredLayer(_message.Message):
    __slots__ = ("point", "sequence", "weight")
    POINT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    point: int
    sequence: int
    weight: int
    def __init__(self, point: _Optional[int] = ..., sequence: _Optional[int] = ..., weight: _Optional[int] = ...) -> None: ...

class StoredMoves(_message.Message):
    __slots__ = ("roster", "numbers", "begun", "prepared", "switched")
    class NumbersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    PREPARED_FIELD_NUMBER: _ClassVar[int]
    SWITCHED_FIELD_NUMBER: _ClassVar[int]
    roster: _shard_pb2.Roster
    numbers: _containers.ScalarMap[str, int]
    begun: _shard_pb2.MoveRequest
    prepared: _shard_pb2.MoveRequest
    switched: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, roster: _Optional[_Union[_shard_pb2.Roster, _Mapping]] = ..., numbers: _Optional[_Mapping[str, int]] = ..., begun: _Optional[_Union[_shard_pb2.MoveRequest, _Mapping]] = ..., prepared: _Optional[_Union[_shard_pb2.MoveRequest, _Mapping]] = ..., switched: _Optional[_Iterable[str]] = ...) -> None: ...

class StoredShard(_message.Message):
    __slots__ = ("sequence", "boots", "namespaces", "era", "layers", "freed", "lists_start", "moves", "boot_ids", "histories")
    class FreedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    BOOTS_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    ERA_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    FREED_FIELD_NUMBER: _ClassVar[int]
    LISTS_START_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    BOOT_IDS_FIELD_NUMBER: _ClassVar[int]
    HISTORIES_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    boots: _containers.RepeatedScalarFieldContainer[int]
    namespaces: _containers.RepeatedCompositeFieldContainer[StoredNamespace]
    era: int
    layers: _containers.RepeatedCompositeFieldContainer[StoredLayer]
    freed: _containers.ScalarMap[int, int]
    lists_start: int
    moves: StoredMoves
    boot_ids: _containers.RepeatedScalarFieldContainer[int]
    histories: _containers.RepeatedCompositeFieldContainer[StoredHistory]
    def __init__(self, sequence: _Optional[int] = ..., boots: _Optional[_Iterable[int]] = ..., namespaces: _Optional[_Iterable[_Union[StoredNamespace, _Mapping]]] = ..., era: _Optional[int] = ..., layers: _Optional[_Iterable[_Union[StoredLayer, _Mapping]]] = ..., freed: _Optional[_Mapping[int, int]] = ..., lists_start: _Optional[int] = ..., moves: _Optional[_Union[StoredMoves, _Mapping]] = ..., boot_ids: _Optional[_Iterable[int]] = ..., histories: _Optional[_Iterable[_Union[StoredHistory, _Mapping]]] = ...) -> None: ...
