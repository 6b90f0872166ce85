"""`manifest.json`, which says what a checkpoint holds. docs/checkpoints.md gives the format."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable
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

from ..checks import integer, one_of
from ..quantising import PACKINGS
from ..tables.config import from_spec
from ..tables.rows import Columns
from ..tables.snapshot import BEFORE_ARRIVAL
from .remote import Url

Folder = Path | Url
NAME = "manifest.json"
CHECKPOINT, EXPORT = "rowbank-checkpoint", "rowbank-export"
_VERSIONS = {CHECKPOINT: 1, EXPORT: 2}  # The latest of each.
DATA_FOLDER = re.compile(r"data-[0-9a-f]{32}")
DATA_FILE = re.compile(r"table\d+-part\d+\.safetensors|extra\.pt|manifest\.tmp")


@dataclass(frozen=True)
class File:
    file: str  # Relative to the manifest.
    bytes: int
    xxh3: str
    rows: int = 0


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
    # The rest are of exports alone.
    exported: bool = False
    packing: str = ""  # "int8" or "int4", if its rows are quantised.
    aged: bool = False  # Its parts have each row's step, so that `horizon` applies to them.


@dataclass(frozen=True)
class Base:
    path: str  # Relative to the checkpoint's folder.
    id: str


@dataclass(frozen=True)
class Manifest:
    folder: Folder
    id: str
    base: Base | None
    positions: dict[str, pb.Position]  # By shard identity.
    extra: File | None
    tables: dict[str, SavedTable]

    kind: str = CHECKPOINT

    def since(self, record: table_pb2.Table, shard: str) -> pb.Position | None:
        """The position at which a shard had just these rows of the table, if it ever had."""
        if self.tables[record.spec.name].generation == record.generation:
            return self.positions.get(shard, BEFORE_ARRIVAL)
        return pb.Position() if record.origin == self.id else None

    def encode(self) -> bytes:
        tables = self.tables.values()
        # Version 1 of an export has every table whole, as floats.
        newer = any(table.exported and (table.incremental or table.packing) for table in tables)
        return seal(
            self.kind,
            version=2 if newer else 1,
            id=self.id,
            base=self.base,
            # The highest, so that a release which lacks any table's hashes refuses the checkpoint.
            hash_version=max(table.hash_version for table in self.tables.values()),
            positions={shard: [at.boot, at.sequence] for shard, at in self.positions.items()},
            extra=self.extra,
            tables=list(map(_entry, tables)),
        )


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


def seal(kind: str, **fields: Any) -> bytes:
    body = json.loads(json.dumps({"format": kind, "version": 1, **fields}, default=_plain))
    return json.dumps(body | {"checksum": _checksum(body)}, indent=1).encode() + b"\n"


def read_manifest(folder: Folder) -> Manifest:
    path = folder / NAME
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(f"there is no checkpoint at {folder}: {path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}") from None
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
        body = _from_release_1(body)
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
    base = body["base"] and Base(str(body["base"]["path"]), str(body["base"]["id"]))
    if not base and any(table.incremental for table in tables.values()):
        raise ValueError("an increment has no base")
    positions = {
        shard: pb.Position(boot=boot, sequence=sequence)
        for shard, (boot, sequence) in body["positions"].items()
    }
    extra = body["extra"] and _file(body["extra"])
    return Manifest(folder, str(body["id"]), base, positions, extra, tables, kind)


def _from_release_1(export: dict[str, Any]) -> dict[str, Any]:
    """Its exports lack all that an increment would start from."""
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


def _file(entry: dict[str, Any]) -> File:
    folder, name = entry["file"].split("/")
    if not DATA_FOLDER.fullmatch(folder) or not DATA_FILE.fullmatch(name):
        raise ValueError(f"{entry['file']!r} is not the name of a checkpoint's file")
    size, rows = (integer(entry[field], field, 0) for field in ("bytes", "rows"))
    return File(entry["file"], size, entry["xxh3"], rows)


def _table(entry: dict[str, Any], hash_version: int, exported: bool) -> SavedTable:
    """Release 1 wrote only the manifest's `hash_version`, which then holds for every table."""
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
        integer(entry["optimizer_start"], "optimizer_start", 0, step),
        slices,
        bool(entry["incremental"]),
        list(map(_file, entry["parts"])),
        integer(entry.get("hash_version", hash_version), "hash_version", 1, hash_version),
        exported,
        packing,
        exported and bool(entry["aged"]),
    )


def read_layers(manifest: Manifest, names: Iterable[str]) -> dict[str, Layers]:
    """Each named table's layers. Bases are read only as far back as those tables need."""
    layers = {name: [(manifest, manifest.tables[name])] for name in names}
    seen = {manifest.id}
    while unfinished := [name for name, own in layers.items() if own[0][1].incremental]:
        assert manifest.base
        link, child = manifest.base, manifest.folder / NAME
        try:
            manifest = read_manifest((manifest.folder / link.path).resolve())
        except (CheckpointError, OSError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"{child} is an increment and needs its base: {error}") from None
        fits = all(_continues(layers[n][0][1], manifest.tables.get(n)) for n in unfinished)
        if manifest.id != link.id or manifest.id in seen or not fits:
            raise CheckpointError(
                f"{manifest.folder / NAME} is not the base that {child} was saved on;"
                " it has been saved over or exchanged since"
            )
        seen.add(manifest.id)
        for name in unfinished:
            layers[name].insert(0, (manifest, manifest.tables[name]))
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
