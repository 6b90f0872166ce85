"""`manifest.json`, which says what a checkpoint holds. It is a format (docs/formats.md).

`Manifest.encode` gives its members, and the dataclasses here give theirs. A `spec` is a TableSpec
as JSON, a `generation` is in hex, and `optimizer_start` is the table's step less its optimizer's
count of steps. Rows last changed before `horizon` have expired. A table without `hash_version` has
the manifest's, and `time` may be absent. `checksum` is the XXH3-64 of all the other members, as
JSON with sorted keys, no spaces and non-ASCII characters escaped.

A `settings` file has the tensors `step` (I64), `field` (I64) and `value` (F64). An increment's has
the changes after its base's step, which replace any from their first step on. An export's gives
only the factors of ids without a row. An export has no `extra`, and one of version 1 may lack
`positions`, and then has only each table's `spec`, `step`, `hash_version` and `parts`.

Among the data files, `increment-<hash>` is the note of an increment on this checkpoint, and
`manifest.tmp` marks a save that may still be under way. Loading needs neither.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from google.protobuf import json_format

from rowbank_proto.errors import CheckpointError, Error
from rowbank_proto.limits import HASH_VERSION, MAX_STEP
from rowbank_proto.specs import check_spec, covers
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..tables.config import from_spec
from ..tables.quantising import PACKINGS
from ..tables.rows import Columns
from ..tables.snapshot import BEFORE_ARRIVAL
from ..utils.checks import integer, one_of
from .remote import Url

Folder = Path | Url
NAME = "manifest.json"
CHECKPOINT, EXPORT = "rowbank-checkpoint", "rowbank-export"
_VERSIONS = {CHECKPOINT: 2, EXPORT: 3}  # The latest of each.
DATA_FOLDER = re.compile(r"data-[0-9a-f]{32}")
DATA_FILE = re.compile(
    r"table\d+-(part\d+|settings)\.safetensors|extra\.pt|manifest\.tmp|increment-\w{16}"
)


@dataclass(frozen=True)
class File:
    file: str  # Relative to the manifest.
    bytes: int
    xxh3: str
    rows: int = 0


@dataclass(frozen=True)
class Base:
    path: str  # Relative to the checkpoint's folder.
    id: str


@dataclass(frozen=True)
class SavedTable:
    spec: table_pb2.TableSpec
    generation: int
    step: int
    horizon: int
    optimizer_start: int
    slices: list[Columns]
    incremental: bool  # Its parts hold only the changes since the base.
    parts: list[File]
    hash_version: int
    root: Base | None = None  # Of an increment: the checkpoint that has the table whole.
    settings: File | None = None  # Its history of settings, or the changes since the base.
    drifts: bool = False  # Its rows are as they last changed, and its history leads on from there.
    # The rest are of exports alone.
    exported: bool = False
    packing: str = ""  # "int8" or "int4", if its rows are quantised.
    aged: bool = False  # Its parts have each row's step, so that `horizon` applies to them.


@dataclass(frozen=True)
class Manifest:
    folder: Folder
    id: str
    base: Base | None
    positions: dict[str, pb.Position]  # By shard identity.
    extra: File | None
    tables: dict[str, SavedTable]

    kind: str = CHECKPOINT
    time: float = 0.0  # Of its snapshot, in seconds since 1970, if the manifest says.

    def since(self, record: table_pb2.Table, shard: str) -> pb.Position | None:
        """The position at which a shard had just these rows of the table, if it ever had."""
        if self.tables[record.spec.name].generation == record.generation:
            return self.positions.get(shard, BEFORE_ARRIVAL)
        return pb.Position() if record.origin == self.id else None

    def encode(self) -> bytes:
        tables = self.tables.values()
        # Version 1 of an export has every table whole, as floats.
        newer = any(table.exported and (table.incremental or table.packing) for table in tables)
        version = 2 if newer else 1
        if any(table.settings or table.optimizer_start < 0 or table.drifts for table in tables):
            version = _VERSIONS[self.kind]  # A reader without idle rows would get them wrong.
        fields = {
            "format": self.kind,
            "version": version,
            "id": self.id,
            "base": self.base,
            # The highest, so that a reader which lacks any table's hashes refuses the checkpoint.
            "hash_version": max(table.hash_version for table in tables),
            "positions": {shard: [at.boot, at.sequence] for shard, at in self.positions.items()},
            "time": self.time,
            "extra": self.extra,
            "tables": list(map(_entry, tables)),
        }
        body = json.loads(json.dumps(fields, default=_plain))
        return json.dumps(body | {"checksum": _checksum(body)}, indent=1).encode() + b"\n"


# A table's entries, from the one that is whole to the latest increment.
Layers = list[tuple[Manifest, SavedTable]]


def _entry(table: SavedTable) -> dict[str, Any]:
    unsaid = ("exported",) if table.exported else ("exported", "packing", "aged")
    entry = {name: value for name, value in vars(table).items() if name not in unsaid}
    return entry | {"generation": f"{table.generation:x}"}


def _plain(value: Any) -> Any:
    if isinstance(value, table_pb2.TableSpec):
        return json_format.MessageToDict(
            value, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
    return dataclasses.asdict(value)


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(
        json.dumps(body, sort_keys=True, separators=(",", ":")).encode()
    )


@contextlib.contextmanager
def reading(path: Folder, missing: str = "") -> Iterator[None]:
    """Name the file in any failure to read it. `missing` is said first if it is not there."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(f"{missing}{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}") from None


def read_manifest(folder: Folder) -> Manifest:
    with reading(path := folder / NAME, f"there is no checkpoint at {folder}: "):
        data = path.read_bytes()
    try:
        return _decode(folder, json.loads(data))
    except CheckpointError:
        raise
    except (
        Error,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        json_format.Error,
    ) as error:
        raise CheckpointError(f"{path} is damaged: {type(error).__name__}: {error}") from None


def _decode(folder: Folder, body: dict[str, Any]) -> Manifest:
    path = folder / NAME
    if (kind := body.get("format")) not in _VERSIONS:
        raise CheckpointError(f"{path} is not the manifest of a rowbank checkpoint or export")
    given = body
    if kind == EXPORT and body["version"] == 1 and "positions" not in body:
        body = _without_positions(body)
    for name, known in (("version", _VERSIONS[kind]), ("hash_version", HASH_VERSION)):
        if integer(body[name], name, 1) > known:
            raise CheckpointError(
                f"{path} has {name} {body[name]}, and this rowbank reads up to {known};"
                " upgrade rowbank"
            )
    if given.pop("checksum") != _checksum(given):
        raise CheckpointError(f"{path} is damaged: it does not match its checksum")
    entries = (_table(entry, body["hash_version"], kind == EXPORT) for entry in body["tables"])
    tables = {table.spec.name: table for table in entries}
    base = _base(body["base"])
    if not base and any(table.incremental for table in tables.values()):
        raise ValueError("an increment has no base")
    positions = {
        shard: pb.Position(boot=boot, sequence=sequence)
        for shard, (boot, sequence) in body["positions"].items()
    }
    extra = body["extra"] and _file(body["extra"])
    if not DATA_FOLDER.fullmatch(f"data-{body['id']}"):
        raise ValueError(f"{body['id']!r} is not the id of a save")
    return Manifest(
        folder, body["id"], base, positions, extra, tables, kind, float(body.get("time", 0))
    )


def _without_positions(export: dict[str, Any]) -> dict[str, Any]:
    """An export of version 1 may lack all that an increment would start from."""
    blank = {"generation": "0", "horizon": 0, "optimizer_start": 0, "incremental": False}
    blank |= {"packing": "", "aged": False, "hash_version": 1}
    tables = [blank | {"slices": [[0, own["spec"]["dim"]]]} | own for own in export["tables"]]
    latest = max(table["hash_version"] for table in tables)
    return export | {
        "base": None,
        "positions": {},
        "extra": None,
        "hash_version": latest,
        "tables": tables,
    }


def _base(entry: dict[str, Any] | None) -> Base | None:
    return Base(str(entry["path"]), str(entry["id"])) if entry else None


def _file(entry: dict[str, Any]) -> File:
    folder, name = entry["file"].split("/")
    if not DATA_FOLDER.fullmatch(folder) or not DATA_FILE.fullmatch(name):
        raise ValueError(f"{entry['file']!r} is not the name of a checkpoint's file")
    size, rows = (integer(entry[field], field, 0) for field in ("bytes", "rows"))
    return File(entry["file"], size, entry["xxh3"], rows)


def _table(entry: dict[str, Any], hash_version: int, exported: bool) -> SavedTable:
    """In version 1 a table may lack the newer fields. Its `hash_version` is then the manifest's."""
    spec = json_format.ParseDict(entry["spec"], table_pb2.TableSpec())
    check_spec(spec)
    from_spec(spec)  # Checks the settings that are stored as JSON.
    edges = [0, *(integer(end, "a column", 1) for _, end in entry["slices"])]
    slices = list(itertools.pairwise(edges))
    if slices != list(map(tuple, entry["slices"])) or sorted({*edges, spec.dim}) != edges:
        raise ValueError(f"the slices of table {spec.name!r} do not cover it")
    one_of(packing := entry["packing"] if exported else "", "packing", "", *PACKINGS)
    step = integer(entry["step"], "step", 0, MAX_STEP)
    return SavedTable(
        spec,
        int(entry["generation"], 16),
        step,
        integer(entry["horizon"], "horizon", 0, step),
        integer(entry["optimizer_start"], "optimizer_start", -MAX_STEP, step),
        slices,
        bool(entry["incremental"]),
        list(map(_file, entry["parts"])),
        integer(entry.get("hash_version", hash_version), "hash_version", 1, hash_version),
        _base(entry.get("root")),
        _file(entry["settings"]) if entry.get("settings") else None,
        bool(entry.get("drifts")),
        exported,
        packing,
        exported and bool(entry["aged"]),
    )


def read_layers(
    manifest: Manifest, names: Iterable[str], ends_only: bool = False
) -> dict[str, Layers]:
    """Each named table's layers. Bases are read only as far back as those tables need.

    With `ends_only`, the layers between an increment and the root that it names are left out.
    """
    read = functools.cache(lambda folder, path: read_manifest((folder / path).resolve()))
    layers = {name: [(manifest, manifest.tables[name])] for name in names}
    for name, chain in layers.items():
        seen = {manifest.id}
        while chain[0][1].incremental:
            child, table = chain[0]
            link, path = (ends_only and table.root) or child.base, child.folder / NAME
            assert link
            try:
                base = read(child.folder, link.path)
            except (CheckpointError, OSError, ValueError, RuntimeError) as cause:
                raise CheckpointError(
                    f"{path} is an increment and needs its base: {cause}"
                ) from None
            if (
                base.id != link.id
                or base.id in seen
                or not _continues(table, base.tables.get(name))
            ):
                raise CheckpointError(
                    f"{base.folder / NAME} is not the base that {path} was saved on;"
                    " it has been saved over or exchanged since"
                )
            seen.add(base.id)
            chain.insert(0, (base, base.tables[name]))
    return layers


def _continues(table: SavedTable, base: SavedTable | None) -> bool:
    fields = ("dim", "row_type")
    return (
        base is not None
        and base.step <= table.step
        and covers(table.spec.num_embeddings, base.spec.num_embeddings)
        and base.hash_version == table.hash_version
        and (base.exported, base.packing, base.aged) == (table.exported, table.packing, table.aged)
        and base.spec.optimizer.rule == table.spec.optimizer.rule
        and all(getattr(base.spec, name) == getattr(table.spec, name) for name in fields)
    )
