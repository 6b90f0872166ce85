"""What the shards, taken together, say about a namespace's tables."""

from collections.abc import Sequence
from dataclasses import dataclass

from rowbank_proto.errors import DataLost, RolledBack, TableNotFound
from rowbank_proto.specs import cell_traffic
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..net.connection import Connection, View
from ..net.link import Link
from .planner import Load, cell_bytes

UNEVEN = "its shards are at different steps, so one of them has lost an update"


@dataclass(frozen=True)
class Found:
    table: table_pb2.Table
    step: int
    horizon: int
    rows: int
    rolled_back: bool  # One of its shards has rolled back, or may have.
    uneven: bool  # Its shards are at different steps.
    switches: int  # Of the connection's view in which it was found.
    has_strays: bool  # `rows` counts some twice.
    has_forgotten: bool

    def check_sound(self, namespace: str, action: str, at_rest: bool) -> None:
        """Refuse a table that may have lost steps. Only one `at_rest` must have even shards."""
        if self.rolled_back or (self.uneven and at_rest):
            raise RolledBack.of(namespace, self.table.spec.name, action, UNEVEN * self.uneven)


def _list(connection: Connection, names: Sequence[str]) -> tuple[View, list[pb.Listing]]:
    def attempt() -> tuple[View, list[pb.Listing]]:
        def ask(link: Link) -> pb.Listing:
            return link.call("List", pb.ListRequest(header=view.header(link), names=names))

        view = connection.view
        return view, connection.each(ask, view.links)

    return connection.following(attempt)


class Survey:
    def __init__(
        self,
        connection: Connection,
        names: Sequence[str] = (),
        answers: tuple[View, list[pb.Listing]] | None = None,
    ) -> None:
        """With `names`, other tables may be left out, which spares the time to list them."""
        self._connection = connection
        self.view, self.listings = answers or _list(connection, names)
        self.links = self.view.links
        self.states: dict[int, dict[Link, pb.TableState]] = {}  # By generation.
        self.published: dict[str, list[int]] = {}  # Each name's generations; normally one.
        self.patches: dict[str, set[int]] = {}  # Those that some shard has published, by name.
        for link, listing in zip(self.links, self.listings):
            for state in listing.tables:
                generation = state.table.generation
                self.states.setdefault(generation, {})[link] = state
                if not state.hidden:
                    known = self.published.setdefault(state.table.spec.name, [])
                    known += [generation] * (generation not in known)
                if patch := state.table.last_patch:
                    self.patches.setdefault(state.table.spec.name, set()).add(patch)

    def unfinished_patches(self) -> set[int]:
        """The patches that some shards have taken, and others have yet to."""
        return {patch for own in self.patches.values() for patch in own} & self.states.keys()

    def record(self, generation: int) -> table_pb2.Table:
        """The table's record. Until a resize has reached every shard, it has the smaller size."""
        tables = [state.table for state in self.states[generation].values()]
        record = min(tables, key=lambda table: table.spec.num_embeddings or 2**63)
        record.has_history = any(table.has_history for table in tables)  # Only its holders know.
        record.drifts = any(table.drifts for table in tables)
        record.unsaved = all(table.unsaved for table in tables)
        record.seeded = any(table.seeded for table in tables)
        return record

    def newest(self, name: str) -> int:
        """The newest generation. A replacement is created everywhere before it is published."""
        generations = self.published[name]
        replacing = [g for g in generations if any(s.hidden for s in self.states[g].values())]
        if len(generations) > 1 and len(replacing) != 1:
            raise DataLost(
                f"the shards hold different tables named {name!r}, so they are not of one cluster;"
                " check the addresses, or load a checkpoint, or drop or reset the table"
            )
        return (replacing or generations)[0]

    def find(self, name: str) -> Found:
        """Raises unless every cell of the table is there."""
        if name not in self.published:
            raise TableNotFound(
                f"namespace {self._connection.options.namespace!r} has no table {name!r};"
                f" it has {sorted(Survey(self._connection).published)[:20]}"
            )
        generation = self.newest(name)
        table, states = self.record(generation), self.states[generation]
        held = []
        for identity in dict.fromkeys(cell.shard for cell in table.cells):
            link = self._connection.by_identity.get(identity)
            if link is None or link not in self.links:
                raise DataLost(self._explain_absence(table, identity))
            if link not in states or states[link].table.cells != table.cells:
                raise DataLost(
                    f"shard {link.address} has lost its part of table {name!r}, in a rollback or"
                    " an interrupted drop; load a checkpoint, or drop or reset the table"
                )
            held.append(states[link])
        return Found(
            table,
            max(state.step for state in held),
            max(state.horizon for state in held),
            sum(state.rows for state in held),
            any(state.rolled_back for state in held),
            len({state.step for state in held}) > 1,
            self.view.switches,
            any(state.has_strays for state in held),
            any(state.has_forgotten for state in held),
        )

    def _explain_absence(self, table: table_pb2.Table, identity: str) -> str:
        strangers = ", ".join(x.address for x in self.links if x.identity not in table.shards)
        cause = f"{strangers} has an empty or foreign data directory, or " if strangers else ""
        return (
            f"table {table.spec.name!r} has rows on shard {identity}, which is not among the"
            f" addresses: {cause}an address is missing. Bring that shard back, or load a checkpoint"
        )

    def loads(self, without: set[str]) -> list[Load]:
        """The shards' loads, leaving out tables that are about to be replaced."""
        loads = []
        for link, listing in zip(self.links, self.listings):
            info = link.info
            load = Load(info.identity, info.host, info.hot_bytes, info.warm_bytes)
            load.stored_bytes, load.resident_bytes = listing.planned_bytes, listing.resident_bytes
            load.traffic = listing.unlisted_traffic
            for table in (state.table for state in listing.tables if not state.hidden):
                for cell in (cell for cell in table.cells if cell.shard == info.identity):
                    if table.spec.name in without:
                        size = int(cell_bytes(table.spec, cell))
                        load.stored_bytes -= size
                        load.resident_bytes -= size * table.spec.resident
                    else:
                        load.traffic += cell_traffic(table.spec, cell)
            loads.append(load)
        return loads
