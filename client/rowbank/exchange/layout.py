"""What is the same for every batch: the features' lanes, and each lane's segments."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.routing.records import LANE, ROUTED_SEGMENT
from rowbank_proto.arrays import starts_of
from rowbank_proto.specs import bucket_count, handle_of

from ..net.link import Link
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog
from .batch import UnknownKey


class Feature(NamedTuple):
    key: str  # In the input.
    name: str  # In the output.
    table: BoundTable
    mean: bool = False
    trainable: bool = True


class Layout:
    """Arrays for the routing kernels, so that no batch loops over tables in Python."""

    def __init__(self, catalog: Catalog, features: Sequence[Feature]) -> None:
        self.version = catalog.version
        self.features, self.workers = features, catalog.connection.workers
        self.names = [feature.name for feature in features]
        self.tables = list(dict.fromkeys(feature.table for feature in features))
        for table in self.tables:
            table.check()
        self.switches = min((table.switches for table in self.tables), default=0)
        self.records = {table: table.record for table in self.tables}
        self.in_doubt = [table for table in self.tables if table.in_doubt]
        self.widths = [feature.table.spec.dim for feature in features]
        self.dims = np.array(self.widths, np.int64)
        self.columns, self.width = starts_of(self.dims), sum(self.widths)
        self.strides = np.full(len(features), self.width)  # Of an output that is one matrix.
        numbers = {table: number for number, table in enumerate(self.tables)}
        self.table_of_feature = np.array([numbers[f.table] for f in features], np.int64)
        self._places: dict[tuple[tuple[str, ...], str], NDArray[np.int64]] = {}
        self._rows: list[tuple[float, ...]] = []
        self._divide(catalog)
        # Gradients take the same route, unless some features get none.
        trained = [at for at, feature in enumerate(features) if feature.trainable]
        self.trained = np.array(trained, np.int64)
        self.training: Layout | None = None
        if 0 < len(trained) < len(features):
            self.training = Layout(catalog, [features[at] for at in trained])

    def _divide(self, catalog: Catalog) -> None:
        lanes: list[tuple[int, ...]] = []
        segments: list[tuple[int, ...]] = []
        lane_places = []
        maps: dict[
            tuple[tuple[int, ...], tuple[int, ...]], int
        ] = {}  # By the cells' segments and sizes.
        # Partial sums add up in the order of the placement, however the addresses were listed.
        shards = dict.fromkeys(s for record in self.records.values() for s in record.shards)
        order = {identity: rank for rank, identity in enumerate(shards)}
        for at, feature in enumerate(self.features):
            record, slices = self.records[feature.table], {}  # type: ignore[var-annotated]
            for index, cell in enumerate(record.cells):
                slices.setdefault((cell.column_start, cell.column_end), []).append((index, cell))
            for (start, end), cells in slices.items():
                handles: dict[int, int] = {}  # Any of a shard's cells stands for them all.
                for index, cell in cells:
                    handles.setdefault(order[cell.shard], handle_of(record, index))
                places = {rank: place for place, rank in enumerate(handles)}
                own = tuple(places[order[cell.shard]] for _, cell in cells)
                bucket_map = maps.setdefault(
                    (own, tuple(bucket_count(c) for _, c in cells)), len(maps)
                )
                limit, first, ends = (
                    record.spec.num_embeddings,
                    len(segments),
                    (min(handles), max(handles)),
                )
                segments += [
                    (rank, len(lanes), rank == ends[0], rank == ends[1], handle)
                    for rank, handle in handles.items()
                ]
                lanes.append((end - start, feature.mean, limit, len(handles), first, bucket_map))
                lane_places.append((at, start))
        self.lanes = np.array([(*lane, 0, 0, 0, 0) for lane in lanes], LANE)
        self.is_disjoint = len(segments) == len(lanes)  # No two shards add to the same output.
        self.feature_of_lane, self.lane_columns = np.array(lane_places, np.int64).T.copy()
        self.bucket_maps = np.concatenate(
            [np.array(own, np.uint16).repeat(sizes) for own, sizes in maps]
        )
        matrix = np.array(segments, np.int64)
        by_shard = np.argsort(matrix[:, 0], kind="stable")
        self.segment_numbers = np.argsort(by_shard)
        ranks_sorted, *fields, self.handles = matrix[by_shard].T.copy()
        self.segments = np.zeros(len(segments), ROUTED_SEGMENT)
        self.segments["lane"], self.segments["opens"], self.segments["closes"] = fields
        self.segment_dims = self.lanes["dim"][self.segments["lane"]]
        self.table_of_segment = self.table_of_feature[self.feature_of_lane[self.segments["lane"]]]
        edges = np.searchsorted(ranks_sorted, np.arange(len(shards) + 1)).tolist()
        self.shards: dict[Link, slice] = {
            catalog.connection.by_identity[identity]: slice(start, end)
            for identity, start, end in zip(shards, edges, edges[1:])
            if start < end
        }

    @functools.cached_property
    def segments_of_features(self) -> list[list[tuple[Link, int, int]]]:
        """For each feature: its segments' shards, their places in those shares, and their lanes."""
        found: list[list[tuple[Link, int, int]]] = [[] for _ in self.features]
        for link, span in self.shards.items():
            for place, lane in enumerate(self.segments["lane"][span].tolist()):
                found[self.feature_of_lane[lane]].append((link, place, lane))
        return found

    def places(self, keys: tuple[str, ...], what: str = "the batch") -> NDArray[np.int64]:
        """Each feature's place among `keys`."""
        places = self._places.get((keys, what))
        if places is None:
            known = {key: place for place, key in enumerate(keys)}
            for key, _, table, *_ in self.features:
                if key not in known:
                    raise UnknownKey(
                        f"{what} has no feature {key!r}, which table {table.name!r} needs;"
                        f" it has {list(keys[:20])}"
                    )
            if len(self._places) > 64:
                self._places.clear()
            places = np.array([known[feature.key] for feature in self.features], np.int64)
            self._places[keys, what] = places
        return places

    def is_unbounded(self) -> bool:
        """A bound on elements comes after a GradScaler's division, and before the split."""
        return bool(np.isinf(self.hyper()[:, -1]).all())

    def hyper(self) -> NDArray[np.float64]:
        """A row of `BoundTable.hyper` for each table, as they are now."""
        rows = [table.hyper() for table in self.tables]
        if rows != self._rows:
            self._rows, self._hyper = rows, np.array(rows, np.float64)
        return self._hyper
