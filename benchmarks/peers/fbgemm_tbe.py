"""FBGEMM's table-batched embedding bags on the CPU, in the trainer's own process."""

from __future__ import annotations

import fbgemm_gpu.split_table_batched_embeddings_ops_training as fbgemm  # type: ignore[import-untyped]
import torch

from benchmarks.peers.contender import time_steps
from benchmarks.workloads import Workload


class FbgemmPeer:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._gradient = workload.gradient()
        spec = (
            workload.rows,
            workload.dim,
            fbgemm.EmbeddingLocation.HOST,
            fbgemm.ComputeDevice.CPU,
        )
        self._bags = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [spec] * workload.tables,
            optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=workload.lr,
            eps=workload.eps,
            # The ids are known to be valid, so spare it a pass over them.
            bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
        )
        for table, weights in enumerate(self._bags.split_embedding_weights()):
            weights.copy_(workload.initial_rows(table))

    def run(self, first_step: int, steps: int, threads: int = 1) -> list[float]:
        torch.set_num_threads(threads)
        return time_steps(self._prepare, self._step, first_step, steps)

    def rows(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        return self._bags.split_embedding_weights()[table][ids]

    def close(self) -> None:
        del self._bags

    def _prepare(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        values, lengths = self._workload.batch_at(step)
        return values, torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])

    def _step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        self._bags(*batch).backward(self._gradient)
