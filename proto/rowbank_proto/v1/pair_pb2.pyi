from rowbank_proto.v1 import shard_pb2 as _shard_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PairRecord(_message.Message):
    __slots__ = ("generation", "identity", "primary", "standby", "term")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    PRIMARY_FIELD_NUMBER: _ClassVar[int]
    STANDBY_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    generation: int
    identity: str
    primary: str
    standby: str
    term: int
    def __init__(self, generation: _Optional[int] = ..., identity: _Optional[str] = ..., primary: _Optional[str] = ..., standby: _Optional[str] = ..., term: _Optional[int] = ...) -> None: ...

class PairState(_message.Message):
    __slots__ = ("copy", "record", "needs_seed")
    COPY_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    NEEDS_SEED_FIELD_NUMBER: _ClassVar[int]
    copy: str
    record: PairRecord
    needs_seed: bool
    def __init__(self, copy: _Optional[str] = ..., record: _Optional[_Union[PairRecord, _Mapping]] = ..., needs_seed: bool = ...) -> None: ...

class PairStatus(_message.Message):
    __slots__ = ("pair", "copy", "record", "has_data", "is_open", "is_doubtful", "leads", "sequence", "silent_seconds", "failure", "release", "arithmetic", "ticket", "streams")
    PAIR_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    HAS_DATA_FIELD_NUMBER: _ClassVar[int]
    IS_OPEN_FIELD_NUMBER: _ClassVar[int]
    IS_DOUBTFUL_FIELD_NUMBER: _ClassVar[int]
    LEADS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    pair: str
    copy: str
    record: PairRecord
    has_data: bool
    is_open: bool
    is_doubtful: bool
    leads: bool
    sequence: int
    silent_seconds: float
    failure: str
    release: str
    arithmetic: str
    ticket: str
    streams: _shard_pb2.StreamOffer
    def __init__(self, pair: _Optional[str] = ..., copy: _Optional[str] = ..., record: _Optional[_Union[PairRecord, _Mapping]] = ..., has_data: bool = ..., is_open: bool = ..., is_doubtful: bool = ..., leads: bool = ..., sequence: _Optional[int] = ..., silent_seconds: _Optional[float] = ..., failure: _Optional[str] = ..., release: _Optional[str] = ..., arithmetic: _Optional[str] = ..., ticket: _Optional[str] = ..., streams: _Optional[_Union[_shard_pb2.StreamOffer, _Mapping]] = ...) -> None: ...

class SeedListing(_message.Message):
    __slots__ = ("point", "names", "sizes")
    POINT_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    point: int
    names: _containers.RepeatedScalarFieldContainer[str]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, point: _Optional[int] = ..., names: _Optional[_Iterable[str]] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("point", "file", "offset")
    POINT_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    point: int
    file: int
    offset: int
    def __init__(self, point: _Optional[int] = ..., file: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

class FollowRequest(_message.Message):
    __slots__ = ("copy", "position")
    COPY_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    copy: str
    position: _shard_pb2.Position
    def __init__(self, copy: _Optional[str] = ..., position: _Optional[_Union[_shard_pb2.Position, _Mapping]] = ...) -> None: ...
