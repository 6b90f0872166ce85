"""A parameter server made of torch's own parts: RemoteModule, sparse EmbeddingBag and Adagrad.

torch has no row-wise Adagrad, so these rows are not comparable with the other contenders'.
"""

from __future__ import annotations

import tempfile
import warnings
from typing import Any

import torch
from torch import nn
from torch.distributed import autograd as dist_autograd
from torch.distributed import rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer

from benchmarks.peers.contender import cores_each, time_steps
from benchmarks.peers.worker import Worker, started, stop
from benchmarks.workloads import Workload

_Request = tuple[torch.Tensor, torch.Tensor]  # Ids and bag offsets, one row for each table.


class RpcPeer:
    """Deals tables out to `servers` processes, and calls them all at once, not once a table.

    This process is the trainer. torch allows one RPC agent a process, so run it in a `Worker`.
    """

    def __init__(self, workload: Workload, servers: int = 2) -> None:
        if not 1 <= servers <= workload.tables:
            raise ValueError(f"cannot deal {workload.tables} tables out to {servers} servers")
        self._workload = workload
        self._folder = tempfile.TemporaryDirectory(prefix="rpc-peer-")
        rendezvous = f"file://{self._folder.name}/rendezvous"
        self._servers = [Worker(_Agent, n + 1, servers, rendezvous) for n in range(servers)]
        self._agent = _Agent(0, servers, rendezvous)
        started(self._servers)

        self._modules: list[Any] = [
            RemoteModule(
                f"rank{n + 1}/cpu", _Tables, (workload, range(n, workload.tables, servers))
            )
            for n in range(servers)
        ]
        self._optimizer = DistributedOptimizer(
            torch.optim.Adagrad,
            [weights for module in self._modules for weights in module.remote_parameters()],
            lr=workload.lr,
            eps=workload.eps,
        )
        gradient = workload.gradient().view(workload.batch, workload.tables, -1).transpose(0, 1)
        self._gradients = [gradient[n::servers].contiguous() for n in range(servers)]

    def run(self, first_step: int, steps: int) -> list[float]:
        return time_steps(self._prepare, self._step, first_step, steps)

    def rows(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        position, server = divmod(table, len(self._modules))
        return self._modules[server].get_module_rref().rpc_sync().rows(position, ids)

    def close(self) -> None:
        del self._optimizer, self._modules
        # Shutting down is collective, so the servers must begin before this process waits.
        for server in self._servers:
            server.send("close")
        self._agent.close()
        stop(self._servers)
        self._folder.cleanup()

    def _prepare(self, step: int) -> list[_Request]:
        values, lengths = (
            tensor.view(self._workload.tables, -1) for tensor in self._workload.batch_at(step)
        )
        offsets = lengths.cumsum(1) - lengths
        servers = len(self._modules)
        # RPC would send the whole storage behind a view.
        return [(values[n::servers].clone(), offsets[n::servers].clone()) for n in range(servers)]

    def _step(self, requests: list[_Request]) -> None:
        with dist_autograd.context() as context:
            calls = [module.forward_async(*ask) for module, ask in zip(self._modules, requests)]
            roots = [
                _Root.apply(call.wait(), gradient) for call, gradient in zip(calls, self._gradients)
            ]
            dist_autograd.backward(context, roots)
            self._optimizer.step(context)


class _Agent:
    """One member of the RPC group. Rank 0 trains, and the others serve from torch's threads."""

    def __init__(self, rank: int, servers: int, rendezvous: str) -> None:
        torch.set_num_threads(cores_each(servers))
        # torch.distributed.rpc warns about its own use of torch.
        warnings.filterwarnings("ignore", "You are using a Backend")
        # TCP only, as between machines. The shared-memory transport also polls while idle.
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=rendezvous, rpc_timeout=300, _transports=["uv"], _channels=["basic"]
        )
        rpc.init_rpc(f"rank{rank}", rank=rank, world_size=servers + 1, rpc_backend_options=options)
        self._open = True

    def close(self) -> None:
        if self._open:
            self._open = False
            rpc.shutdown(timeout=15)


class _Tables(nn.Module):
    def __init__(self, workload: Workload, tables: range) -> None:
        super().__init__()
        self.bags: Any = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(
                workload.initial_rows(table), freeze=False, mode="sum", sparse=True
            )
            for table in tables
        )

    def forward(self, values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """Pooled rows [tables, batch, dim], so that each table's gradient is contiguous."""
        return torch.stack([bag(*request) for bag, *request in zip(self.bags, values, offsets)])

    def rows(self, position: int, ids: torch.Tensor) -> torch.Tensor:
        return self.bags[position].weight.detach()[ids]


class _Root(torch.autograd.Function):
    """A scalar whose gradient is given.

    Distributed backward starts only from scalars, and a real loss would charge this peer for
    arithmetic that the others skip.
    """

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        ctx.gradient = gradient
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.gradient, None
