"""A shard's threads share a call's rows, and change no bit."""

import threading

import numpy as np
import pytest
import torch

import rowbank as rb
from rowbank_kernels.cpu.crew import Crew
from rowbank_kernels.cpu.grouping import CHECKED_SEGMENT, contributions, group
from rowbank_kernels.interface import KERNEL_SEGMENT
from rowbank_proto.cores import usable_cores


def test_every_row_is_in_one_part_and_other_threads_take_some():
    segments, seen, threads = np.zeros(3, KERNEL_SEGMENT), [], set()
    segments["first"], segments["count"] = [0, 1, 1], [1, 0, 100]

    def work(_, own):
        threads.add(threading.get_ident())
        seen.extend(row for s in own for row in range(s["first"], s["first"] + s["count"]))

    Crew(3).share(segments, 10**6, work)
    assert sorted(seen) == list(range(101)) and len(threads) > 1


@pytest.mark.parametrize("sizes", [[30_000] * 5, [0, 90_000, 1, 0], [9_000, 9_000, 9_000, 70_000]])
def test_grouping_is_the_same_on_any_number_of_threads(sizes):
    random, segments = np.random.default_rng(0), np.zeros(len(sizes), CHECKED_SEGMENT)
    segments["cell"], segments["dim"], segments["bags"] = [3, 1, 3, 2, 7][: len(sizes)], 4, -1
    segments["ids"], segments["first_id"] = sizes, np.cumsum(sizes) - sizes
    segments["first_value"] = 4 * segments["first_id"]
    ids, none = random.integers(20_000, size=sum(sizes)), np.empty(0, np.int32)
    results = []
    for crew in (Crew(1), Crew(2), Crew(5)):
        groups = group(segments, ids, crew)
        results.append([*groups, *contributions(groups, none, none.view(np.float32), crew)])
        assert np.array_equal(groups.ids[groups.inverse], ids)
    assert len(crew.spans_of_blocks(groups.id_edges)) > 1
    for result in results[1:]:
        assert all(map(np.array_equal, result, results[0]))


def test_any_number_of_threads_gives_the_same_bits(servers, connect):
    results = []
    for threads in (1, 3):
        cluster = connect(servers(threads=threads)[0].address)
        tables = [
            rb.Table("pooled", 64, num_embeddings=30_000),
            rb.Table("narrow", 9, dtype=torch.float16, num_embeddings=30_000),
        ]
        bags = rb.EmbeddingBagCollection(cluster, tables, rb.optim.Adam(0.1))
        torch.manual_seed(0)
        for size in (1, 20, 20, 1):
            lengths = torch.full((2 * 40_000 // size,), size)
            batch = rb.JaggedBatch(["pooled", "narrow"], torch.randint(30_000, (80_000,)), lengths)
            results.append(out := bags(batch).values())
            out.sin().sum().backward()
    assert all(map(torch.equal, results[:4], results[4:]))


@pytest.mark.parametrize(("text", "limited"), [("50000 100000", True), ("max 100000", False)])
def test_a_containers_quota_limits_the_cores(tmp_path, text, limited):
    free = usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text(text)
    assert usable_cores(tmp_path) == (1 if limited else free)
