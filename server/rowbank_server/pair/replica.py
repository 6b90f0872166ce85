"""This server's copy of the shard: its id, and filling it from the primary's recovery point."""

import logging
import threading
import time
import uuid
from typing import Any

from google.protobuf import json_format

from rowbank_proto.errors import SnapshotLost, StorageError
from rowbank_proto.sizes import format_size
from rowbank_proto.v1.pair_pb2 import FetchRequest, PairState, SeedListing

from ..recovery.directory import DataDirectory
from ..recovery.power import UnflushedMark
from ..recovery.records import damaged
from ..tiers.file_chores import replace_file
from .peer import Peer

log = logging.getLogger(__name__)

_FETCH_SECONDS = 20.0


class Replica:
    def __init__(self, directory: DataDirectory) -> None:
        self._directory, self._lock = directory, threading.Lock()
        self.state = PairState(copy=uuid.uuid4().hex)
        if directory.pair_file.exists():
            try:
                self.state = json_format.Parse(directory.pair_file.read_bytes(), PairState())
            except (json_format.ParseError, ValueError) as error:
                raise damaged(directory.pair_file, str(error)) from None
        self.store()
        self.is_doubtful = UnflushedMark(directory.path).is_from_another_boot()
        files = (*directory.points.glob("*/memory"), *directory.log.glob("*"))
        self.has_data = not self.state.needs_seed and any(own.stat().st_size for own in files)

    def store(self, **changes: Any) -> None:
        with self._lock:
            path, fields = self._directory.pair_file, self.state.ListFields()
            state = PairState(**{field.name: value for field, value in fields} | changes)
            replace_file(path, (json_format.MessageToJson(state) + "\n").encode())
            self.state = state

    def abandon(self) -> None:
        """Take a new id, so that no record can ever name these files again."""
        self.store(copy=uuid.uuid4().hex, needs_seed=True)
        self.is_doubtful = self.has_data = False

    def fetch(self, primary: Peer, identity: str) -> None:
        from ..recovery import points  # Loads the kernels.

        directory, started = self._directory, time.monotonic()
        listing = SeedListing.FromString(primary.call("Seed", SeedListing(), _FETCH_SECONDS))
        self.abandon()
        directory.empty(identity, listing.point)
        directory.check_space(sum(listing.sizes))
        draft = points.new_draft(directory).resolve()
        (draft / "rocks").mkdir()
        for number, (name, size) in enumerate(zip(listing.names, listing.sizes)):
            if (path := (draft / name).resolve()).parent not in (draft, draft / "rocks"):
                raise StorageError(f"a recovery point cannot have the file {name!r}")
            with open(path, "wb") as file:
                while file.tell() < size:
                    request = FetchRequest(point=listing.point, file=number, offset=file.tell())
                    if not file.write(primary.call("Fetch", request, _FETCH_SECONDS)):
                        raise SnapshotLost(f"the primary's file {name!r} is cut short")
        if listing.point:
            points.publish_draft(directory, listing.point, [])
        self.store(needs_seed=False)
        total, seconds = format_size(sum(listing.sizes)), time.monotonic() - started
        log.info("fetched %s of the primary's recovery point in %.1f s", total, seconds)
