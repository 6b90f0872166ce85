from rowbank_proto.v1 import table_pb2 as _table_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Position(_message.Message):
    __slots__ = ("boot", "sequence")
    BOOT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    boot: int
    sequence: int
    def __init__(self, boot: _Optional[int] = ..., sequence: _Optional[int] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("namespace", "shard", "seen", "epoch", "roster", "mover", "protocol")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    MOVER_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    shard: str
    seen: Position
    epoch: int
    roster: int
    mover: str
    protocol: int
    def __init__(self, namespace: _Optional[str] = ..., shard: _Optional[str] = ..., seen: _Optional[_Union[Position, _Mapping]] = ..., epoch: _Optional[int] = ..., roster: _Optional[int] = ..., mover: _Optional[str] = ..., protocol: _Optional[int] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ("position",)
    POSITION_FIELD_NUMBER: _ClassVar[int]
    position: Position
    def __init__(self, position: _Optional[_Union[Position, _Mapping]] = ...) -> None: ...

class HelloRequest(_message.Message):
    __slots__ = ("protocol", "namespace")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    namespace: str
    def __init__(self, protocol: _Optional[int] = ..., namespace: _Optional[str] = ...) -> None: ...

class ShardInfo(_message.Message):
    __slots__ = ("version", "identity", "host", "device", "hot_bytes", "warm_bytes", "durability", "read_only", "streams", "whereabouts", "ticket", "pair", "copy")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    HOT_BYTES_FIELD_NUMBER: _ClassVar[int]
    WARM_BYTES_FIELD_NUMBER: _ClassVar[int]
    DURABILITY_FIELD_NUMBER: _ClassVar[int]
    READ_ONLY_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    WHEREABOUTS_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PAIR_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    version: str
    identity: str
    host: str
    device: str
    hot_bytes: int
    warm_bytes: int
    durability: str
    read_only: bool
    streams: StreamOffer
    whereabouts: Whereabouts
    ticket: str
    pair: str
    copy: str
    def __init__(self, version: _Optional[str] = ..., identity: _Optional[str] = ..., host: _Optional[str] = ..., device: _Optional[str] = ..., hot_bytes: _Optional[int] = ..., warm_bytes: _Optional[int] = ..., durability: _Optional[str] = ..., read_only: bool = ..., streams: _Optional[_Union[StreamOffer, _Mapping]] = ..., whereabouts: _Optional[_Union[Whereabouts, _Mapping]] = ..., ticket: _Optional[str] = ..., pair: _Optional[str] = ..., copy: _Optional[str] = ...) -> None: ...

class SwitchRequest(_message.Message):
    __slots__ = ("header", "copy")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    header: Header
    copy: str
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., copy: _Optional[str] = ...) -> None: ...

class StreamOffer(_message.Message):
    __slots__ = ("key", "port", "socket", "user")
    KEY_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    port: int
    socket: str
    user: int
    def __init__(self, key: _Optional[bytes] = ..., port: _Optional[int] = ..., socket: _Optional[str] = ..., user: _Optional[int] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("header", "names")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    header: Header
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class TableState(_message.Message):
    __slots__ = ("table", "hidden", "step", "horizon", "rows", "rolled_back", "has_strays", "has_forgotten")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ROLLED_BACK_FIELD_NUMBER: _ClassVar[int]
    HAS_STRAYS_FIELD_NUMBER: _ClassVar[int]
    HAS_FORGOTTEN_FIELD_NUMBER: _ClassVar[int]
    table: _table_pb2.Table
    hidden: bool
    step: int
    horizon: int
    rows: int
    rolled_back: bool
    has_strays: bool
    has_forgotten: bool
    def __init__(self, table: _Optional[_Union[_table_pb2.Table, _Mapping]] = ..., hidden: bool = ..., step: _Optional[int] = ..., horizon: _Optional[int] = ..., rows: _Optional[int] = ..., rolled_back: bool = ..., has_strays: bool = ..., has_forgotten: bool = ...) -> None: ...

class Listing(_message.Message):
    __slots__ = ("position", "tables", "namespaces", "epoch", "job", "planned_bytes", "resident_bytes", "unlisted_traffic", "incomplete")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    PLANNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNLISTED_TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    INCOMPLETE_FIELD_NUMBER: _ClassVar[int]
    position: Position
    tables: _containers.RepeatedCompositeFieldContainer[TableState]
    namespaces: _containers.RepeatedScalarFieldContainer[str]
    epoch: int
    job: str
    planned_bytes: int
    resident_bytes: int
    unlisted_traffic: float
    incomplete: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, position: _Optional[_Union[Position, _Mapping]] = ..., tables: _Optional[_Iterable[_Union[TableState, _Mapping]]] = ..., namespaces: _Optional[_Iterable[str]] = ..., epoch: _Optional[int] = ..., job: _Optional[str] = ..., planned_bytes: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., unlisted_traffic: _Optional[float] = ..., incomplete: _Optional[_Iterable[int]] = ...) -> None: ...

class StatsRequest(_message.Message):
    __slots__ = ("header", "sweep")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    header: Header
    sweep: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., sweep: _Optional[_Iterable[int]] = ...) -> None: ...

class TableStats(_message.Message):
    __slots__ = ("namespace", "name", "step", "hot_rows", "warm_rows", "cold_rows", "generation", "lag_steps", "lag_seconds")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    HOT_ROWS_FIELD_NUMBER: _ClassVar[int]
    WARM_ROWS_FIELD_NUMBER: _ClassVar[int]
    COLD_ROWS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    LAG_STEPS_FIELD_NUMBER: _ClassVar[int]
    LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    name: str
    step: int
    hot_rows: int
    warm_rows: int
    cold_rows: int
    generation: int
    lag_steps: int
    lag_seconds: float
    def __init__(self, namespace: _Optional[str] = ..., name: _Optional[str] = ..., step: _Optional[int] = ..., hot_rows: _Optional[int] = ..., warm_rows: _Optional[int] = ..., cold_rows: _Optional[int] = ..., generation: _Optional[int] = ..., lag_steps: _Optional[int] = ..., lag_seconds: _Optional[float] = ...) -> None: ...

class ShardStats(_message.Message):
    __slots__ = ("tables", "values")
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    TABLES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[TableStats]
    values: _containers.ScalarMap[str, float]
    def __init__(self, tables: _Optional[_Iterable[_Union[TableStats, _Mapping]]] = ..., values: _Optional[_Mapping[str, float]] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("header", "wire_type", "training", "since", "presence", "hint", "sizes", "payload")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    WIRE_TYPE_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    header: Header
    wire_type: _table_pb2.RowType
    training: bool
    since: Position
    presence: bool
    hint: bool
    sizes: _containers.RepeatedScalarFieldContainer[int]
    payload: bytes
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., wire_type: _Optional[_Union[_table_pb2.RowType, str]] = ..., training: bool = ..., since: _Optional[_Union[Position, _Mapping]] = ..., presence: bool = ..., hint: bool = ..., sizes: _Optional[_Iterable[int]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class LookupReply(_message.Message):
    __slots__ = ("position", "sizes", "payload")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    position: Position
    sizes: _containers.RepeatedScalarFieldContainer[int]
    payload: bytes
    def __init__(self, position: _Optional[_Union[Position, _Mapping]] = ..., sizes: _Optional[_Iterable[int]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class ClaimRequest(_message.Message):
    __slots__ = ("header", "job")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    header: Header
    job: str
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., job: _Optional[str] = ...) -> None: ...

class SessionState(_message.Message):
    __slots__ = ("name", "step", "ready", "last", "last_verdict", "epoch", "world", "left")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    LAST_VERDICT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    WORLD_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    name: str
    step: int
    ready: bool
    last: FinishRequest
    last_verdict: Verdict
    epoch: int
    world: int
    left: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., step: _Optional[int] = ..., ready: bool = ..., last: _Optional[_Union[FinishRequest, _Mapping]] = ..., last_verdict: _Optional[_Union[Verdict, _Mapping]] = ..., epoch: _Optional[int] = ..., world: _Optional[int] = ..., left: _Optional[_Iterable[int]] = ...) -> None: ...

class Sessions(_message.Message):
    __slots__ = ("position", "sessions", "epoch", "job")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    position: Position
    sessions: _containers.RepeatedCompositeFieldContainer[SessionState]
    epoch: int
    job: str
    def __init__(self, position: _Optional[_Union[Position, _Mapping]] = ..., sessions: _Optional[_Iterable[_Union[SessionState, _Mapping]]] = ..., epoch: _Optional[int] = ..., job: _Optional[str] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("header", "job", "rank", "goodbye")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    header: Header
    job: str
    rank: int
    goodbye: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., job: _Optional[str] = ..., rank: _Optional[int] = ..., goodbye: bool = ...) -> None: ...

class Creation(_message.Message):
    __slots__ = ("table", "step", "horizon")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    table: _table_pb2.Table
    step: int
    horizon: int
    def __init__(self, table: _Optional[_Union[_table_pb2.Table, _Mapping]] = ..., step: _Optional[int] = ..., horizon: _Optional[int] = ...) -> None: ...

class Publication(_message.Message):
    __slots__ = ("generation", "replace")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    generation: int
    replace: bool
    def __init__(self, generation: _Optional[int] = ..., replace: bool = ...) -> None: ...

class Resizing(_message.Message):
    __slots__ = ("generation", "num_embeddings", "trial")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    NUM_EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    generation: int
    num_embeddings: int
    trial: bool
    def __init__(self, generation: _Optional[int] = ..., num_embeddings: _Optional[int] = ..., trial: bool = ...) -> None: ...

class AlterRequest(_message.Message):
    __slots__ = ("header", "create", "publish", "configure", "drop", "resize", "advance")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CREATE_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_FIELD_NUMBER: _ClassVar[int]
    CONFIGURE_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    ADVANCE_FIELD_NUMBER: _ClassVar[int]
    header: Header
    create: _containers.RepeatedCompositeFieldContainer[Creation]
    publish: _containers.RepeatedCompositeFieldContainer[Publication]
    configure: _containers.RepeatedCompositeFieldContainer[_table_pb2.Table]
    drop: _containers.RepeatedScalarFieldContainer[int]
    resize: _containers.RepeatedCompositeFieldContainer[Resizing]
    advance: _containers.RepeatedCompositeFieldContainer[Creation]
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., create: _Optional[_Iterable[_Union[Creation, _Mapping]]] = ..., publish: _Optional[_Iterable[_Union[Publication, _Mapping]]] = ..., configure: _Optional[_Iterable[_Union[_table_pb2.Table, _Mapping]]] = ..., drop: _Optional[_Iterable[int]] = ..., resize: _Optional[_Iterable[_Union[Resizing, _Mapping]]] = ..., advance: _Optional[_Iterable[_Union[Creation, _Mapping]]] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("header", "client", "number", "cell", "delete", "weights_only", "settings", "sizes", "payload")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CELL_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ONLY_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    header: Header
    client: str
    number: int
    cell: int
    delete: bool
    weights_only: bool
    settings: bool
    sizes: _containers.RepeatedScalarFieldContainer[int]
    payload: bytes
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., client: _Optional[str] = ..., number: _Optional[int] = ..., cell: _Optional[int] = ..., delete: bool = ..., weights_only: bool = ..., settings: bool = ..., sizes: _Optional[_Iterable[int]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("job", "session", "step", "rank", "world", "rank_timeout")
    JOB_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_FIELD_NUMBER: _ClassVar[int]
    RANK_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    job: str
    session: str
    step: int
    rank: int
    world: int
    rank_timeout: float
    def __init__(self, job: _Optional[str] = ..., session: _Optional[str] = ..., step: _Optional[int] = ..., rank: _Optional[int] = ..., world: _Optional[int] = ..., rank_timeout: _Optional[float] = ...) -> None: ...

class StageRequest(_message.Message):
    __slots__ = ("header", "turn", "kind", "piece", "more", "wire_type", "want_norm", "note", "unscale", "sizes", "payload")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FUSED: _ClassVar[StageRequest.Kind]
        STEPPED: _ClassVar[StageRequest.Kind]
        SKIP: _ClassVar[StageRequest.Kind]
        LEAVE: _ClassVar[StageRequest.Kind]
        BARRIER: _ClassVar[StageRequest.Kind]
    FUSED: StageRequest.Kind
    STEPPED: StageRequest.Kind
    SKIP: StageRequest.Kind
    LEAVE: StageRequest.Kind
    BARRIER: StageRequest.Kind
    HEADER_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    WIRE_TYPE_FIELD_NUMBER: _ClassVar[int]
    WANT_NORM_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    UNSCALE_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    header: Header
    turn: Turn
    kind: StageRequest.Kind
    piece: int
    more: bool
    wire_type: _table_pb2.RowType
    want_norm: bool
    note: str
    unscale: float
    sizes: _containers.RepeatedScalarFieldContainer[int]
    payload: bytes
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ..., kind: _Optional[_Union[StageRequest.Kind, str]] = ..., piece: _Optional[int] = ..., more: bool = ..., wire_type: _Optional[_Union[_table_pb2.RowType, str]] = ..., want_norm: bool = ..., note: _Optional[str] = ..., unscale: _Optional[float] = ..., sizes: _Optional[_Iterable[int]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class AwaitRequest(_message.Message):
    __slots__ = ("header", "turn", "finished")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    header: Header
    turn: Turn
    finished: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ..., finished: bool = ...) -> None: ...

class FinishRequest(_message.Message):
    __slots__ = ("header", "session", "step", "commit", "scale", "reason", "horizons", "sizes", "payload")
    class HorizonsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    HEADER_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    HORIZONS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    header: Header
    session: str
    step: int
    commit: bool
    scale: float
    reason: str
    horizons: _containers.ScalarMap[str, int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    payload: bytes
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., session: _Optional[str] = ..., step: _Optional[int] = ..., commit: bool = ..., scale: _Optional[float] = ..., reason: _Optional[str] = ..., horizons: _Optional[_Mapping[str, int]] = ..., sizes: _Optional[_Iterable[int]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class RowAges(_message.Message):
    __slots__ = ("max_rows", "rows", "steps", "counts")
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    max_rows: int
    rows: int
    steps: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, max_rows: _Optional[int] = ..., rows: _Optional[int] = ..., steps: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("position", "state", "non_finite", "deciders", "note", "reason", "missing", "squared_norms", "ages")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        WAITING: _ClassVar[Verdict.State]
        READY: _ClassVar[Verdict.State]
        COMMITTED: _ClassVar[Verdict.State]
        ABORTED: _ClassVar[Verdict.State]
    WAITING: Verdict.State
    READY: Verdict.State
    COMMITTED: Verdict.State
    ABORTED: Verdict.State
    class SquaredNormsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class AgesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: RowAges
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[RowAges, _Mapping]] = ...) -> None: ...
    POSITION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    DECIDERS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    SQUARED_NORMS_FIELD_NUMBER: _ClassVar[int]
    AGES_FIELD_NUMBER: _ClassVar[int]
    position: Position
    state: Verdict.State
    non_finite: _containers.RepeatedScalarFieldContainer[str]
    deciders: _containers.RepeatedScalarFieldContainer[int]
    note: str
    reason: str
    missing: _containers.RepeatedScalarFieldContainer[int]
    squared_norms: _containers.ScalarMap[str, float]
    ages: _containers.MessageMap[str, RowAges]
    def __init__(self, position: _Optional[_Union[Position, _Mapping]] = ..., state: _Optional[_Union[Verdict.State, str]] = ..., non_finite: _Optional[_Iterable[str]] = ..., deciders: _Optional[_Iterable[int]] = ..., note: _Optional[str] = ..., reason: _Optional[str] = ..., missing: _Optional[_Iterable[int]] = ..., squared_norms: _Optional[_Mapping[str, float]] = ..., ages: _Optional[_Mapping[str, RowAges]] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("generation", "since")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    generation: int
    since: Position
    def __init__(self, generation: _Optional[int] = ..., since: _Optional[_Union[Position, _Mapping]] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("header", "name", "tables", "marks", "unheld", "for_copy")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    UNHELD_FIELD_NUMBER: _ClassVar[int]
    FOR_COPY_FIELD_NUMBER: _ClassVar[int]
    header: Header
    name: str
    tables: _containers.RepeatedCompositeFieldContainer[Selection]
    marks: bool
    unheld: bool
    for_copy: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., name: _Optional[str] = ..., tables: _Optional[_Iterable[_Union[Selection, _Mapping]]] = ..., marks: bool = ..., unheld: bool = ..., for_copy: bool = ...) -> None: ...

class ScanRequest(_message.Message):
    __slots__ = ("header", "name", "cell", "after", "limit", "buckets", "settings_after", "last", "ids_only")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CELL_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_AFTER_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    IDS_ONLY_FIELD_NUMBER: _ClassVar[int]
    header: Header
    name: str
    cell: int
    after: int
    limit: int
    buckets: bytes
    settings_after: int
    last: int
    ids_only: bool
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., name: _Optional[str] = ..., cell: _Optional[int] = ..., after: _Optional[int] = ..., limit: _Optional[int] = ..., buckets: _Optional[bytes] = ..., settings_after: _Optional[int] = ..., last: _Optional[int] = ..., ids_only: bool = ...) -> None: ...

class SavedRequest(_message.Message):
    __slots__ = ("header", "lineages")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    LINEAGES_FIELD_NUMBER: _ClassVar[int]
    header: Header
    lineages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., lineages: _Optional[_Iterable[int]] = ...) -> None: ...

class ScanReply(_message.Message):
    __slots__ = ("after", "sizes", "payload")
    AFTER_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    after: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    payload: bytes
    def __init__(self, after: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class RankRequest(_message.Message):
    __slots__ = ("header", "name", "cell", "after", "k", "metric", "sizes", "payload")
    class Metric(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DOT: _ClassVar[RankRequest.Metric]
        COSINE: _ClassVar[RankRequest.Metric]
        L2: _ClassVar[RankRequest.Metric]
    DOT: RankRequest.Metric
    COSINE: RankRequest.Metric
    L2: RankRequest.Metric
    HEADER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CELL_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    header: Header
    name: str
    cell: int
    after: int
    k: int
    metric: RankRequest.Metric
    sizes: _containers.RepeatedScalarFieldContainer[int]
    payload: bytes
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., name: _Optional[str] = ..., cell: _Optional[int] = ..., after: _Optional[int] = ..., k: _Optional[int] = ..., metric: _Optional[_Union[RankRequest.Metric, str]] = ..., sizes: _Optional[_Iterable[int]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class RankReply(_message.Message):
    __slots__ = ("after", "sizes", "payload")
    AFTER_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    after: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    payload: bytes
    def __init__(self, after: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("identity", "address")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    identity: str
    address: str
    def __init__(self, identity: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class Roster(_message.Message):
    __slots__ = ("number", "cluster", "members")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    number: int
    cluster: str
    members: _containers.RepeatedCompositeFieldContainer[Member]
    def __init__(self, number: _Optional[int] = ..., cluster: _Optional[str] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ...) -> None: ...

class Goal(_message.Message):
    __slots__ = ("members", "namespace", "table", "sharding")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[Member]
    namespace: str
    table: str
    sharding: str
    def __init__(self, members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., namespace: _Optional[str] = ..., table: _Optional[str] = ..., sharding: _Optional[str] = ...) -> None: ...

class Whereabouts(_message.Message):
    __slots__ = ("roster", "latest", "goal", "attempt", "leader")
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    LEADER_FIELD_NUMBER: _ClassVar[int]
    roster: Roster
    latest: int
    goal: Goal
    attempt: str
    leader: Member
    def __init__(self, roster: _Optional[_Union[Roster, _Mapping]] = ..., latest: _Optional[int] = ..., goal: _Optional[_Union[Goal, _Mapping]] = ..., attempt: _Optional[str] = ..., leader: _Optional[_Union[Member, _Mapping]] = ...) -> None: ...

class Handover(_message.Message):
    __slots__ = ("namespace", "sessions", "fenced", "tables", "has_tables")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    FENCED_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    HAS_TABLES_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    sessions: Sessions
    fenced: _containers.RepeatedScalarFieldContainer[str]
    tables: _containers.RepeatedCompositeFieldContainer[TableState]
    has_tables: bool
    def __init__(self, namespace: _Optional[str] = ..., sessions: _Optional[_Union[Sessions, _Mapping]] = ..., fenced: _Optional[_Iterable[str]] = ..., tables: _Optional[_Iterable[_Union[TableState, _Mapping]]] = ..., has_tables: bool = ...) -> None: ...

class MoveRequest(_message.Message):
    __slots__ = ("header", "phase", "goal", "attempt", "roster", "leader", "namespaces")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        BEGIN: _ClassVar[MoveRequest.Phase]
        FREEZE: _ClassVar[MoveRequest.Phase]
        SEAL: _ClassVar[MoveRequest.Phase]
        PREPARE: _ClassVar[MoveRequest.Phase]
        SWITCH: _ClassVar[MoveRequest.Phase]
        THAW: _ClassVar[MoveRequest.Phase]
        ABORT: _ClassVar[MoveRequest.Phase]
        FORWARD: _ClassVar[MoveRequest.Phase]
    BEGIN: MoveRequest.Phase
    FREEZE: MoveRequest.Phase
    SEAL: MoveRequest.Phase
    PREPARE: MoveRequest.Phase
    SWITCH: MoveRequest.Phase
    THAW: MoveRequest.Phase
    ABORT: MoveRequest.Phase
    FORWARD: MoveRequest.Phase
    HEADER_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    LEADER_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    header: Header
    phase: MoveRequest.Phase
    goal: Goal
    attempt: str
    roster: Roster
    leader: Member
    namespaces: _containers.RepeatedCompositeFieldContainer[Handover]
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., phase: _Optional[_Union[MoveRequest.Phase, str]] = ..., goal: _Optional[_Union[Goal, _Mapping]] = ..., attempt: _Optional[str] = ..., roster: _Optional[_Union[Roster, _Mapping]] = ..., leader: _Optional[_Union[Member, _Mapping]] = ..., namespaces: _Optional[_Iterable[_Union[Handover, _Mapping]]] = ...) -> None: ...

class MoveReply(_message.Message):
    __slots__ = ("position", "namespaces", "switched")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    SWITCHED_FIELD_NUMBER: _ClassVar[int]
    position: Position
    namespaces: _containers.RepeatedCompositeFieldContainer[Handover]
    switched: bool
    def __init__(self, position: _Optional[_Union[Position, _Mapping]] = ..., namespaces: _Optional[_Iterable[_Union[Handover, _Mapping]]] = ..., switched: bool = ...) -> None: ...
