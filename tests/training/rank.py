"""What each rank does for test_ranks.py: many scenarios, each with its result in a file."""

import os
import signal
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rowbank as rb
from rowbank.checkpoint import files, filling, parts
from rowbank.job import session
from rowbank.tables import pages
from tests.training.jobs import RUNS, train
from tests.training.pushes import IDS, commit_on_first_shard_only, counter, push, value


def opening(connect, rank, world):
    cluster = connect()
    for if_exists, expected in ("error", 1), ("attach", 2), ("reset", 1), ("reset", 1):
        push(counter(cluster, if_exists=if_exists))
        assert value(cluster) == expected
        dist.barrier()
    with pytest.raises(rb.InvalidInput, match="already exists"):
        counter(cluster, if_exists="error")
    rb.Embedding(cluster, "new", 2)(IDS).sum().backward()
    assert cluster.table("new").step == 1


def direct_changes(connect, rank, world):
    cluster = connect()
    rows, table = counter(cluster), cluster.table("counter")
    table.apply_gradients(IDS, torch.full((len(IDS), 1), -2.0 * rank))
    assert value(cluster) == pytest.approx(world - 1)
    table.reset_optimizer(rb.optim.Adagrad(2.0))
    push(rows, 5)
    assert value(cluster) == pytest.approx(world + 1)


def checkpoints(connect, rank, world):
    cluster, folder = connect(), Path(sys.argv[1], "checkpoint")
    rows = counter(cluster)
    for _ in rb.prefetch([IDS] * 3, rows):
        push(rows)
    cluster.save(folder, extra={"from": rank})
    push(rows)
    assert (cluster.load(folder), value(cluster)) == ({"from": 0}, 3)
    push(rows)
    assert (value(cluster), cluster.table("counter").step) == (4, 4)
    with pytest.raises(rb.CheckpointError, match="manifest.json"):
        cluster.save(folder / "manifest.json")
    # Ranks that only look at the tables do not fence the job by saving them.
    with connect() as onlookers:
        onlookers.save(folder)
    push(rows)
    assert value(cluster) == 5


def shared_streaming(connect, rank, world):
    """Each file is slowed down, so that no rank can take all the work before another comes."""
    cluster, root, ids = connect(), Path(sys.argv[1]), torch.arange(6000)
    rows, table, seen = counter(cluster), cluster.table("counter"), []
    table.write(ids[16:], ids[16:, None].float())

    def slowly(original, failing=False):
        def call(*args):
            seen.append(time.sleep(0.03))
            assert not failing
            return original(*args)

        return call

    def took_part():
        count = len(seen)
        seen.clear()
        return count > 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages, "_PAGE_BYTES", 5000)
        patch.setattr(parts, "_PART_BYTES", 4000)
        patch.setattr(files.Draft, "write", slowly(write := files.Draft.write))
        patch.setattr(filling, "write_rows", slowly(filling.write_rows))
        push(rows)
        pending = cluster.save(root / "shared", wait=False)
        push(rows)  # Every row changes, so the load is a whole one.
        pending.wait()
        assert took_part()
        cluster.load(root / "shared")
        assert took_part() and value(cluster) == 1 and len(table) == 6000
        cluster.export(root / f"own{rank}")  # The other ranks cannot reach rank 0's folder.
        assert took_part() == (rank == 0)
        patch.setattr(files.Draft, "write", slowly(write, failing=rank > 0))
        cluster.save(root / "repeated")
        assert took_part()
    cluster.load(root / "repeated")
    assert torch.equal(table.read(ids[16:]), ids[16:, None].float())


def nan_on_one_rank(connect, rank, world):
    cluster = connect()
    rows = counter(cluster)
    scale = torch.nn.Linear(1, 1, bias=False)
    scale.forward = lambda factor: -rows(IDS).sum() * factor + scale.weight.sum()
    model = torch.nn.parallel.DistributedDataParallel(scale)
    with pytest.raises(rb.NonFiniteGradient):
        model(float("nan") if rank == 1 else 1.0).backward()
    model(1.0).backward()
    assert value(cluster) == 1


def clipping_sequences(connect, rank, world):
    """Rank 0, which speaks for all, never has a gradient."""
    cluster = connect(reduction="sum")
    rows = counter(cluster, fused=False)
    sparse, size = rb.optim.SparseOptimizer(rows), len(IDS) ** 0.5
    for lr in range(1, 6):
        before = value(cluster)
        for end in rows.zero_grad, sparse.zero_grad, sparse.step:
            if rank == 1:
                push(rows, 4)
            assert rb.optim.clip_grad_norm_(rows, 2 * size) == pytest.approx(4 * size)
            assert rb.optim.clip_grad_norm_(rows, size) == pytest.approx(2 * size)
            sparse.param_groups[0]["lr"] = lr
            end()
        push(rows)
        rb.optim.clip_grad_norm_(rows, size)
        push(rows)
        sparse.step()
        assert value(cluster) - before == pytest.approx(lr * (2 + world), 1e-5)


def disagreement(connect, rank, world):
    cluster = connect()
    rows = counter(cluster, fused=False)
    push(rows)
    rb.optim.clip_grad_norm_(rows, 100)
    if rank:
        with pytest.raises(rb.Error, match="out of step: rank 0 dropped"):
            rb.optim.SparseOptimizer(rows).step()
    rows.zero_grad()
    fused = counter(cluster)
    with pytest.raises(rb.Error, match="rank 0 is in an optimizer step; rank 1 is in a backward"):
        push(fused) if rank else rb.optim.SparseOptimizer(rows).step()
    push(fused)
    assert value(cluster) == 1


def both_kinds_of_module(connect, rank, world):
    cluster = connect(reduction="sum")
    fused, stepped = counter(cluster), counter(cluster, fused=False)
    sparse = rb.optim.SparseOptimizer(stepped)
    for modules in [fused, stepped], [stepped]:
        if rank:
            sum(-module(IDS).sum() for module in modules).backward()
        else:
            cluster.skip_step()
        sparse.step()
    assert value(cluster) == 3 * (world - 1)


def long_evaluation(connect, rank, world):
    cluster = connect(rank_timeout=3)
    rows = counter(cluster)
    push(rows)
    end = time.monotonic() + 4
    while rank == 0 and time.monotonic() < end:
        with torch.no_grad():
            assert rows(IDS).eq(1).all()
        time.sleep(0.2)
    push(rows)
    assert value(cluster) == 2


def saving_on_one_rank(connect, rank, world):
    cluster, folder = connect(), Path(sys.argv[1], "late")
    push(counter(cluster))
    warned = folder.with_name("warned")

    def note(message, *args):
        assert "every rank must call save" in message % args
        warned.touch()

    while rank and not warned.exists():
        time.sleep(0.05)
    with (
        mock.patch.object(session, "_HINT_AFTER_SECONDS", 0),
        mock.patch.object(session.log, "warning", note),
    ):
        cluster.save(folder)


def asynchronous(connect, rank, world):
    """The ranks take different numbers of steps, and nothing is averaged."""
    cluster = connect(mode="async")
    rows = counter(cluster, if_exists="reset")
    with cluster.join():
        for _ in range(rank + 1):
            push(rows)
    assert value(cluster) == world * (world + 1) / 2


def leaving_early(connect, rank, world):
    cluster = connect()
    rows = counter(cluster)
    push(rows)
    if rank == 1:
        cluster.close()
    else:
        with pytest.raises(rb.RankLost, match=r"rank 1 .*cluster.join"):
            push(rows)


def pause(connect, rank, world):
    pids = [None] * world
    dist.all_gather_object(pids, os.getpid())
    cluster = connect(rank_timeout=3)
    rows = counter(cluster)
    push(rows)
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
        push(rows)  # The step that the other had staged is whole.
    try:
        for _ in range(2):
            with pytest.raises(rb.RankLost, match=f"rank {1 - rank} "):
                push(rows)
    finally:
        os.kill(pids[1], signal.SIGCONT)
    dist.barrier()  # Rank 0 lives on with its connection open, and rank 1 does not wait for it.


def restart(connect, rank, world):
    """After one process died between its commits."""
    cluster = connect()
    rows = counter(cluster)
    assert value(cluster) == 1
    push(rows)
    assert value(cluster) == 2


def half_commit(connect, rank, world):
    cluster = connect()
    rows = counter(cluster)
    push(rows)
    commit_on_first_shard_only(cluster, rows)


def death(connect, rank, world):
    cluster = connect(rank_timeout=3)
    rows = counter(cluster)
    push(rows)
    dist.barrier()
    if rank == world - 1:
        os._exit(0)  # Any other status would make torchrun end the rest.
    with pytest.raises(rb.RankLost, match=f"rank {world - 1} is dead"):
        push(rows, 100)


def training(run, connect, rank, world):
    return train(run, connect(reduction=run.reduction), world, rank)


CHECKS = [
    opening,
    direct_changes,
    checkpoints,
    shared_streaming,
    saving_on_one_rank,
    nan_on_one_rank,
    clipping_sequences,
    disagreement,
    both_kinds_of_module,
    asynchronous,
    restart,
    half_commit,
]
SCENARIOS = {name: partial(training, run) for name, run in RUNS.items()} | {
    check.__name__: check for check in [*CHECKS, long_evaluation, leaving_early, pause, death]
}


def main(directory, addresses, prefix, *names):
    dist.init_process_group("gloo")
    rank, world, clusters = dist.get_rank(), dist.get_world_size(), []

    def connect(name, **options):
        clusters.append(rb.connect(addresses, f"{prefix}-{name}", timeout=60, **options))
        return clusters[-1]

    for name in names:
        dist.barrier()
        try:
            result = SCENARIOS[name](partial(connect, name), rank, world)
        except BaseException:
            result = traceback.format_exc()
            print(f"{name} failed on rank {rank}:", result, flush=True)
        torch.save(result, Path(directory, f"{name}.{rank}"))
        while clusters:
            clusters.pop().close()
    os._exit(0)  # The process group cannot be shut down once a rank has gone.


if __name__ == "__main__":
    main(*sys.argv[1:])
