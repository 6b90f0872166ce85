"""What the tests of running shards share."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import torch
from prometheus_client.parser import text_string_to_metric_families

import rowbank as rb

ROOT = Path(__file__).parents[2]
DASHBOARD = ROOT / "deploy/monitoring/grafana/dashboards/rowbank.json"


def clean_environment(**variables):
    """Without any settings of the person who runs the tests."""
    return {k: v for k, v in os.environ.items() if not k.startswith("ROWBANK_")} | variables


def run(*command, env=None, cwd=None, exit_code=0):
    done = subprocess.run(
        [*map(str, command)], env=env, cwd=cwd, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done


def refusal(folder, *flags, **variables):
    """The only line of a server that does not start."""
    command = (sys.executable, "-m", "rowbank_server", "--listen=127.0.0.1:0", *flags)
    done = run(*command, env=clean_environment(**variables), cwd=folder, exit_code=1)
    (line,) = (done.stdout + done.stderr).splitlines()
    return line


def probe(*arguments, exit_code=0, **variables):
    command = (sys.executable, "-m", "rowbank_server.probe", *arguments)
    done = run(*command, env=clean_environment(**variables), exit_code=exit_code)
    return done.stdout + done.stderr


def eventually(condition, seconds=240):
    """Its first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def logged_address(server, what):
    """From the latest line that says `<what> on HOST:PORT`."""
    return eventually(lambda: re.findall(rf"{what} on (127[\d.]+:\d+)", server.log))[-1]


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as page:
        return page.read().decode()


class Scrape:
    def __init__(self, address):
        self.families = list(text_string_to_metric_families(fetch(f"http://{address}/metrics")))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels, of which there must be some."""
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"{name} {labels} is not exported"
        return sum(sample.value for sample in found)


def dashboard_targets(with_pairs=False):
    """By default, less those that name a metric which only the servers of a pair export."""
    panels = json.loads(DASHBOARD.read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    return [target for target in targets if with_pairs or "rowbank_pair_" not in target["expr"]]


def train(cluster, name="items", rows=100, steps=1):
    """Each step subtracts 1 from every weight of the first `rows` rows."""
    module = rb.Embedding(
        cluster, name, 8, optimizer=rb.optim.SGD(lr=1.0), sharding=rb.sharding.RowWise()
    )
    for _ in range(steps):
        module(torch.arange(rows)).sum().backward()
    return module
