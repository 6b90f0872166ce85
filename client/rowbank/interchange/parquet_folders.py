"""Folders of Parquet files: which files count, and what a table's folder is called."""

import importlib.util
import re
from collections.abc import Iterator

import xxhash

from rowbank_proto.errors import CheckpointError, Error, InvalidInput

from ..checkpoint.manifest import NAME, Folder
from .sources import SourceFile, entries_of, size_of
from .stored import has_safetensors

# It is in a table's folder until the export has ended. It is not Parquet, so every reader stops.
UNFINISHED = "incomplete.parquet"
_LONGEST_NAME = 200  # In bytes. File systems allow 255.


def need_pyarrow() -> None:
    if importlib.util.find_spec("pyarrow") is None:
        raise Error("Parquet needs the package pyarrow, which is missing; install rowbank[parquet]")


def folder_name(table: str) -> str:
    """The name, with %XX for what a path, a glob or a reader of partitions would obey."""
    name = re.sub(r"^[._]|[^\w.-]", lambda m: "".join(f"%{b:02X}" for b in m[0].encode()), table)
    if len(name.encode()) <= _LONGEST_NAME:
        return name
    start = name.encode()[: _LONGEST_NAME - 17].decode(errors="ignore")
    return f"{start}~{xxhash.xxh3_64_hexdigest(table.encode())}"


def parquet_files(path: Folder) -> list[SourceFile]:
    """The Parquet files of a source. There are none if it is of another format."""
    if (size := size_of(path)) is not None:
        return [file] if (file := SourceFile(path, size)).kind() == "parquet" else []
    if has_safetensors(entries := entries_of(path)):
        return []
    if not (files := list(_walk(path, entries))):
        hint = "; cluster.load reads rowbank's own format" if NAME in entries else ""
        raise InvalidInput(
            f"{path} has no Parquet or safetensors files. It has {list(entries)[:10]}{hint}"
        )
    # An export has a folder for each table, and partitions have an = in their names.
    folders = {str(file.path.parent) for file in files}
    if len(tables := {re.sub(r"/[^/]*=[^/]*", "", folder) for folder in folders}) > 1:
        raise InvalidInput(
            f"{path} has Parquet files in folders that are not partitions, and so may be different"
            f" tables: {sorted(tables)[:10]}; give one as the source, or name them like part=1"
        )
    return files


def _walk(folder: Folder, entries: dict[str, int | None]) -> Iterator[SourceFile]:
    if UNFINISHED in entries or ("_temporary" in entries and "_SUCCESS" not in entries):
        raise CheckpointError(
            f"{folder} is incomplete: the job that writes it has not ended, or has failed; wait for"
            " it, or run it again"
        )
    if entries.keys() & {"_delta_log", ".hoodie"}:
        raise InvalidInput(
            f"{folder} is a Delta or Hudi table, whose files may include deleted rows; write it"
            " out as plain Parquet first"
        )
    for name, size in entries.items():
        if name.startswith((".", "_")) and "=" not in name:  # As _SUCCESS, _metadata and .crc are.
            continue
        if size is None:
            yield from _walk(folder / name, entries_of(folder / name))
        elif (file := SourceFile(folder / name, size)).kind(by_name=True) == "parquet":
            yield file
