"""Keeping a chain of increments whole: checking a base, and protecting it from later saves.

An increment leaves a *note* among its base's files, which holds the path back to the increment.

If a base is replaced while an increment on it is being written, the save that finishes later is
refused, unless both finish at the same instant.
"""

import itertools
import logging
import os

import xxhash

from rowbank_proto.errors import CheckpointError

from .files import check_present, id_in, is_same, manifest_text, path_between, sizes_in, sync
from .manifest import Base, Folder, Manifest, read_layers, read_manifest

log = logging.getLogger("rowbank")


def read_base(base: Folder, folder: Folder, kind: str) -> tuple[Manifest, dict[str, Base]]:
    """Read the base of an increment in the folder, and the `root` of each of its tables.

    An increment on a damaged chain could never be loaded, so the files at both ends are checked.
    """
    manifest = read_manifest(base)
    if manifest.kind != kind:
        raise CheckpointError(
            f"{base} holds a {manifest.kind.replace('-', ' ')}, which cannot be the base of a"
            f" {kind.replace('-', ' ')}"
        )
    chains = read_layers(manifest, manifest.tables, ends_only=True)
    manifests = {layer.id: layer for layers in chains.values() for layer, _ in layers}
    for layer in manifests.values():
        if is_same(folder, layer.folder):
            raise CheckpointError(
                f"saving in {folder} would destroy the increment's own base; choose another"
                " folder, or save in full"
            )
        tables = (table for layers in chains.values() for at, table in layers if at is layer)
        check_present(
            layer.folder, (file for own in tables for file in (*own.parts, own.settings) if file)
        )
    # An increment that names no root has left no note either.
    for older, newer in {
        (older.id, newer.id)
        for layers in chains.values()
        for (older, _), (newer, table) in itertools.pairwise(layers)
        if not table.root
    }:
        leave_note(manifests[older], manifests[newer].folder)
    roots = {name: layers[0][0] for name, layers in chains.items()}
    return manifest, {n: Base(path_between(folder, at.folder), at.id) for n, at in roots.items()}


def leave_note(base: Manifest, increment: Folder) -> None:
    """Make it known that an increment rests on the base, unless the base is read-only."""
    path, data = os.fsencode(path_between(base.folder, increment)), base.folder / f"data-{base.id}"
    try:
        data.mkdir(exist_ok=True)
        (note := data / f"increment-{xxhash.xxh3_64_hexdigest(path)}").write_bytes(path)
        sync(note)
        sync(data)
    except OSError as error:
        log.warning("nothing will keep a save from replacing the base %s: %s", base.folder, error)


def check_no_increments(folder: Folder) -> None:
    """Refuse to replace what the folder holds, if an increment that left a note still needs it."""
    if not (own := id_in(manifest_text(folder))):
        return
    data = folder / f"data-{own}"
    for note in (name for name in sizes_in(data) if name.startswith("increment-")):
        increment = (folder / os.fsdecode((data / note).read_bytes())).resolve()
        # It may have been deleted or saved over since, and this may be only a copy of its base.
        base = read_manifest(increment).base if own in (manifest_text(increment) or "") else None
        if base and base.id == own and is_same(folder, (increment / base.path).resolve()):
            raise CheckpointError(
                f"saving in {folder} would cut off the increment in {increment}, which rests on"
                " it; choose another folder, or first delete the increments on this one"
            )
