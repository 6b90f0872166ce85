"""The time of a training step: against the peers, and in rowbank's own variations."""

from __future__ import annotations

from dataclasses import replace

import torch

from benchmarks.harness import Report, Scale, interleave, method, scaled, workers
from benchmarks.kernels import CpuKernelsAlone
from benchmarks.ours import Remote
from benchmarks.peers.fbgemm_tbe import FbgemmPeer
from benchmarks.peers.rpc_server import RpcPeer
from benchmarks.peers.torchrec_gloo import TorchRecPeer
from benchmarks.peers.worker import Worker
from benchmarks.workloads import MULTI_HOT, ONE_HOT, Workload

OURS, LOGGED, KERNELS = (
    "rowbank",
    "rowbank, default durability",
    "rowbank's kernels alone, 1 thread",
)
FBGEMM, TORCHREC, RPC = "FBGEMM in process, 1 thread", "TorchRec, 2 gloo ranks", "RPC server"
TCP, GRPC = "rowbank over TCP", "rowbank over gRPC"
FBGEMM_TWO = "FBGEMM in process, 2 threads"
_TARGETS = {
    ONE_HOT.name: {TORCHREC: 2, RPC: 3},
    MULTI_HOT.name: {TORCHREC: 1.6, FBGEMM: 1.3, RPC: 5},
}
_TOLERANCE = 1e-4  # Popular rows move by several units, summed in different orders.


def _check_agreement(workload: Workload, contenders: dict[str, Worker], steps: int) -> float:
    """Train all alike. Returns the largest difference from FBGEMM on the first batch's rows."""
    for contender in contenders.values():
        contender.call("run", 0, steps)
    ids, worst = workload.batch_at(0)[0].view(workload.tables, -1), 0.0
    for table in (0, workload.tables - 1):
        expected = contenders[FBGEMM].call("rows", table, ids[table])
        if torch.equal(expected, workload.initial_rows(table)[ids[table]]):
            raise SystemExit("the rows did not train")
        for name in contenders.keys() - {RPC}:  # Its Adagrad is element-wise.
            error = float((contenders[name].call("rows", table, ids[table]) - expected).abs().max())
            if not error <= _TOLERANCE:
                raise SystemExit(f"{name} differs from FBGEMM by {error} on {workload.name}")
            worst = max(worst, error)
    return worst


def peers(report: Report, scale: Scale) -> None:
    for workload in (scaled(ONE_HOT, scale), scaled(MULTI_HOT, scale)):
        with workers() as start:
            contenders = {
                OURS: start(Remote, workload),
                KERNELS: start(CpuKernelsAlone, workload),
                FBGEMM: start(FbgemmPeer, workload),
                TORCHREC: start(TorchRecPeer, workload),
                RPC: start(RpcPeer, workload),
            }
            error = _check_agreement(workload, contenders, scale.steps)
            runs = {name: method(own) for name, own in contenders.items()}
            runs[FBGEMM_TWO] = method(contenders[FBGEMM], "run", 2)
            for name, transport in ((TCP, "tcp"), (GRPC, "grpc")):
                runs[name] = method(contenders[OURS], "run_over", transport)
            times = interleave(runs, scale, fresh=True)
        report.show(f"{workload.name}, ms a step", times)
        print(f"  Rows agree with FBGEMM's within {error:.1e}.")
        for peer, target in _TARGETS[workload.name].items():
            report.at_least(
                f"{workload.name}: speed against {peer}", times[peer] / times[OURS], target
            )
        report.at_least(f"{workload.name}: TCP against TorchRec", times[TORCHREC] / times[TCP], 1.3)
        report.at_least(
            f"{workload.name}: kernels against FBGEMM's", times[FBGEMM] / times[KERNELS], 2
        )
        _default_durability(report, scale, workload)


def _default_durability(report: Report, scale: Scale, workload: Workload) -> None:
    """Beside one peer only, since the tables of all would leave the log no page cache."""
    with workers() as start:
        ours, logged = start(Remote, workload), start(Remote, workload, durability="log")
        runs = {OURS: method(ours), LOGGED: method(logged)}
        runs[TORCHREC] = method(start(TorchRecPeer, workload))
        new = interleave(runs, scale)
        if scale.shrink == 1:
            logged.call("run_through_points", 2)
        steady = interleave(runs, scale)
    for state, times in (("a new shard", new), ("steady state", steady)):
        report.show(f"{workload.name} by durability, {state}, ms a step", times)
        ratio = times[LOGGED] / times[OURS]
        report.at_most(f"{workload.name}: time with the default log, {state}", ratio, 1.25)


def modes(report: Report, scale: Scale) -> None:
    for workload in (scaled(ONE_HOT, scale), scaled(MULTI_HOT, scale)):
        with workers() as start:
            ours = start(Remote, workload)
            runs = {"fused": method(ours), "stepped": method(ours, "run_stepped")}
            times = interleave(runs, scale, fresh=True)
            report.show(f"{workload.name} by mode, ms a step", times)
            report.at_most(
                f"{workload.name}: stepped against fused time",
                times["stepped"] / times["fused"],
                1.2,
            )
            if workload.bag > 1:
                _variable_batch(report, scale, ours)
            else:
                _prefetch(report, scale, ours, times["fused"])


def _variable_batch(report: Report, scale: Scale, ours: Worker) -> None:
    forms = {"expanded": False, "variable": True}
    runs = {name: method(ours, "run_repeated", form) for name, form in forms.items()}
    times, sizes = interleave(runs, scale, fresh=True), {}
    for name, run in runs.items():
        before = ours.call("stats")["client"]
        run(0, scale.steps)
        after = ours.call("stats")["client"]
        sent = sum(after[way] - before[way] for way in ("bytes_sent", "bytes_received"))
        sizes[name] = sent / scale.steps / 1e6
    report.show("multi-hot with each bag 8 times, ms a step", times)
    report.show("the same, MB on the wire a step", sizes)
    report.at_least(
        "variable batch: speed against expanded", times["expanded"] / times["variable"], 2
    )
    report.at_most(
        "variable batch: bytes against expanded", sizes["variable"] / sizes["expanded"], 0.2
    )


def _prefetch(report: Report, scale: Scale, ours: Worker, sparse: float) -> None:
    kinds = {"no prefetch": None, "exact": 0, "staleness=1": 1}
    runs = {name: method(ours, "run_beside_dense", sparse / 1000, n) for name, n in kinds.items()}
    times = interleave(runs, scale, fresh=True)
    report.show(f"one-hot beside an idle dense step of {sparse:.1f} ms, ms added to it", times)
    for name, target in (("exact", 35), ("staleness=1", 85)):
        hidden = 100 * (1 - times[name] / times["no prefetch"])
        report.at_least(f"prefetch, {name}: sparse time hidden", hidden, target, "%")


def tables(report: Report, scale: Scale) -> None:
    few = scaled(ONE_HOT, scale)
    many = replace(few, tables=10 * few.tables, rows=few.rows // 10, batch=round(few.batch / 10))
    with workers() as start:
        runs = {f"{own.tables} tables": method(start(Remote, own)) for own in (few, many)}
        times = interleave(runs, scale)
    report.show("one-hot with the same ids in total, ms a step", times)
    report.at_most("260 tables against 26: time", times["260 tables"] / times["26 tables"], 1.3)
