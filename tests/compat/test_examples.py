"""What the latest release's README, manual and examples/ show still works with today's code."""

import json
import random
import re
import shlex
import subprocess
import sys

import pytest
import torch

import rowbank as rb
from tests.compat.processes import Shard, environment_of, pair, run, start
from tests.compat.releases import TODAY
from tests.compat.saved import assert_same
from tests.servers import addresses

# Each test runs many programs, which may have to compile kernels first.
pytestmark = [pytest.mark.compat, pytest.mark.timeout(900)]

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
# Without learning anything in the tables, the losses stay above 0.6 and 4.8.
TARGET_LOSSES = {"dlrm.py": 0.45, "sequence.py": 2.0}
FLAGS = """
import json, typer.main
from rowbank.cli import app

commands = typer.main.get_command(app).commands
print(json.dumps([f"{n} {f}" for n, c in commands.items() for p in c.params for f in p.opts]))
"""


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Today's, with room for resident tables."""
    with pair(tmp_path_factory.mktemp("examples"), hot_memory="256MiB") as shards:
        yield start(shards, TODAY)


@pytest.fixture(scope="module")
def pages(latest):
    return [latest.root / "README.md", *sorted(latest.root.glob("docs/*.md"))]


def blocks(page, language):
    """This leaves out blocks titled "sketch", which need something that a test lacks."""
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


def test_the_manuals_code_runs(pages, shards, tmp_path):
    programs = {page.stem: code for page in pages if "rowbank" in (code := blocks(page, "python"))}
    assert {"README", "api", "checkpoints", "migrating", "serving", "training"} <= programs.keys()
    for name, code in programs.items():
        (folder := tmp_path / name).mkdir()
        (folder / "page.py").write_text(code)
        run(TODAY, "page.py", cwd=folder, shards=shards)


def test_the_examples_learn(latest, shards, tmp_path):
    examples = {path.name: path for path in latest.root.glob("examples/*.py")}
    assert examples.keys() == {*TARGET_LOSSES, "retrieval.py"}
    for name, target in TARGET_LOSSES.items():
        launcher = TORCHRUN if "torchrun" in examples[name].read_text() else []
        output = run(TODAY, *launcher, examples[name], cwd=tmp_path, shards=shards)
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        assert losses[-1] < target < losses[0], output

    # Each user likes the movies of one genre in ten, so guessing would recall 0.05 of them.
    chance = random.Random(0)
    ratings = (
        f"{user}::{movie}::{5 if at % 9 else 1}::{at}\n"
        for user in range(150)
        for at, movie in enumerate(chance.sample(range(user % 10, 400, 10), 30))
    )
    (tmp_path / "ratings.dat").write_text("".join(ratings))
    (tmp_path / "movies.dat").write_text("".join(f"{n}::Title::g{n % 10}\n" for n in range(400)))
    output = run(TODAY, examples["retrieval.py"], tmp_path, cwd=tmp_path, shards=shards)
    assert float(re.search(r"^topk +recall@20 (\S+)", output, re.M)[1]) > 0.5, output


def commands_in(pages, shards):
    """The lines that run `rowbank`, with these shards in place of the manual's addresses."""
    first, second, third = addresses(shards)
    hosts = {"a:7400": first, "b:7400": second, "c:7400": third}
    hosts |= {"127.0.0.1:7400": first, "127.0.0.1:7401": second}
    hosts["$ROWBANK_SHARDS"] = f"{first},{second}"
    text = "\n".join(blocks(page, "(?:sh|console)") for page in pages)
    for line in dict.fromkeys(re.findall(r"^(?:\$ )?rowbank (.*)", text, re.M)):
        yield shlex.split(re.sub(r"[\w.]+:740\d|\$\w+", lambda found: hosts[found[0]], line))


def first_line(command, shards):
    """Run a command that never ends, until it has printed something."""
    with subprocess.Popen(
        [sys.executable, "-u", "-m", "rowbank", *command],
        env=environment_of(TODAY, shards),
        stdout=subprocess.PIPE,
    ) as process:
        try:
            return process.stdout.readline()
        finally:
            process.kill()


def test_the_manuals_commands_run(pages, shards, tmp_path):
    for namespace in ("ranker", "shop"):
        with rb.connect(addresses(shards), namespace) as cluster:
            items = rb.Embedding(cluster, "items", 4, 10, if_exists="reset")
            cluster.save(tmp_path / ("backups/monday" if namespace == "ranker" else namespace))
            items(torch.tensor([1, 2])).sum().backward()
            cluster.save(tmp_path / f"expected-{namespace}")
    (third,) = start([Shard(tmp_path / "third", hot_memory="256MiB")], TODAY)
    try:
        # Those of this page need containers.
        commands = list(commands_in([p for p in pages if p.stem != "deployment"], [*shards, third]))
        names = {command[0] for command in commands}
        assert names == {"demo", "load", "mirror", "reshard", "save", "status"}
        for command in commands:
            if {"--watch", "--every"} & set(command):
                assert first_line(command, shards), command
            else:
                run(TODAY, "-m", "rowbank", *command, cwd=tmp_path, shards=shards)
        with rb.connect(third.address, "shop", read_only=True) as mirror:
            assert mirror.table("items").step == 1
    finally:
        third.kill()
    with rb.connect(addresses(shards), "ranker-copy", read_only=True) as copy:
        copy.save(tmp_path / "copy")
    assert_same(tmp_path / "copy", tmp_path / "expected-ranker")


def test_status_reports_all_that_it_did(latest, shards, tmp_path):
    (old,) = start([Shard(tmp_path / "old")], latest)
    try:
        theirs, ours = (
            json.loads(run(release, "-m", "rowbank", "status", "--json", cwd=tmp_path, shards=own))
            for release, own in [(latest, [old]), (TODAY, shards)]
        )
    finally:
        old.kill()
    assert ours.keys() >= theirs.keys() and ours["client"].keys() >= theirs["client"].keys()
    assert ours["shards"][0].keys() >= theirs["shards"][0].keys() >= {"hot_rows"}


def test_every_command_keeps_its_flags(latest, tmp_path):
    def flags(release):
        server = run(release, "-m", "rowbank_server", "--help", cwd=tmp_path)
        client = run(release, "-c", FLAGS, cwd=tmp_path)
        return {*re.findall(r"--[a-z-]+", server), *json.loads(client)}

    theirs = flags(latest)
    assert {"--hot-memory", "mirror --every"} <= theirs and theirs - flags(TODAY) == set()
