"""Runs the restartable job under Ray Train, undisturbed and then with kills, on shards of its own.

Start it only in a network namespace that has nothing but loopback.
"""

import os
import socket
import sys
import tempfile

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

import rowbank as rb
from tests.public.restart_job import KILLS, train


def fit(folder, kills):
    TorchTrainer(
        lambda: train(folder, kills),
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(
            storage_path=f"{folder}/ray", failure_config=FailureConfig(max_failures=len(kills))
        ),
    ).fit()


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    # Ray keeps sockets in its folder, so the path must be short.
    with rb.local_cluster() as shards, tempfile.TemporaryDirectory() as scratch:
        os.environ["ROWBANK_SHARDS"] = ",".join(shards.addresses)
        ray.init(
            address="local",
            num_cpus=3,
            object_store_memory=100 << 20,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=scratch,
        )
        try:
            fit(sys.argv[1], {})
            fit(sys.argv[2], KILLS)
        finally:
            ray.shutdown()
