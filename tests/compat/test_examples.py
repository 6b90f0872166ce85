"""What an old release's README, manual and examples/ show still works with today's code."""

import json
import re
import shlex

import pytest

from tests.compat.processes import pair, run, start
from tests.compat.releases import TODAY
from tests.compat.saved import assert_same, manifest

pytestmark = pytest.mark.compat

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
# Without learning anything in the tables, the losses stay above 0.6 and 4.8.
TARGET_LOSSES = {"dlrm.py": 0.45, "sequence.py": 2.0}


@pytest.fixture(scope="module")
def roomy_shards(old, tmp_path_factory):
    """Today's shards with room for resident tables, and without the tables of another release."""
    with pair(tmp_path_factory.mktemp(f"examples-{old}"), hot_memory="256MiB") as shards:
        yield start(shards, TODAY)


def blocks(page, language):
    """This leaves out blocks titled "sketch", which need something that a test lacks."""
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


def test_the_manuals_code_runs(old, roomy_shards, tmp_path):
    pages = [old.root / "README.md", *sorted(old.root.glob("docs/*.md"))]
    programs = {page.stem: code for page in pages if "rowbank" in (code := blocks(page, "python"))}
    assert {"README", "api", "checkpoints", "migrating", "training"} <= programs.keys()
    for name, code in programs.items():
        (folder := tmp_path / name).mkdir()
        (folder / "page.py").write_text(code)
        run(TODAY, "page.py", cwd=folder, shards=roomy_shards)


def test_the_examples_learn(old, roomy_shards, tmp_path):
    examples = sorted(old.root.glob("examples/*.py"))
    assert {example.name for example in examples} >= {"dlrm.py", "sequence.py"}
    for example in examples:
        launcher = TORCHRUN if "torchrun" in example.read_text() else []
        output = run(TODAY, *launcher, example, cwd=tmp_path, shards=roomy_shards)
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        assert losses[-1] < TARGET_LOSSES[example.name] < losses[0], output


def test_the_checkpoint_commands_run(old, roomy_shards, tmp_path):
    def rowbank(release, *arguments):
        run(release, "-m", "rowbank", *arguments, cwd=tmp_path, shards=roomy_shards)

    # The commands expect a trained table named "items" in this namespace, and a base checkpoint.
    setup = """
import torch, rowbank as rb
with rb.connect(namespace="ranker") as cluster:
    items = rb.Embedding(cluster, "items", 4, 10, if_exists="reset")
    cluster.save("backups/monday")
    items(torch.tensor([1, 2])).sum().backward()
    cluster.save("expected")
"""
    run(old, "-c", setup, cwd=tmp_path, shards=roomy_shards)
    lines = blocks(old.root / "docs/checkpoints.md", "sh").splitlines()
    commands = [shlex.split(line)[1:] for line in lines]
    assert {"save", "load", "export"} <= {command[0] for command in commands}
    for command in commands:
        rowbank(TODAY, *command)
    rowbank(old, "save", "copy", "--namespace", "ranker-copy")
    assert_same(tmp_path / "copy", tmp_path / "expected")
    assert sum(part["rows"] for part in manifest(tmp_path / "serving")["tables"][0]["parts"]) == 10


def test_status_reports_all_that_it_did(old, old_shards, todays_shards, tmp_path):
    theirs, ours = (
        json.loads(run(release, "-m", "rowbank", "status", "--json", cwd=tmp_path, shards=shards))
        for release, shards in [(old, old_shards), (TODAY, todays_shards)]
    )
    assert ours.keys() >= theirs.keys() and ours["client"].keys() >= theirs["client"].keys()
    assert ours["shards"][0].keys() >= theirs["shards"][0].keys() >= {"hot_rows"}


@pytest.mark.parametrize("command", ["rowbank_server", "rowbank demo", "rowbank status"])
def test_a_command_keeps_its_flags(command, old, tmp_path):
    theirs, ours = (
        set(re.findall(r"--[a-z-]+", run(release, "-m", *command.split(), "--help", cwd=tmp_path)))
        for release in (old, TODAY)
    )
    assert len(theirs) > 3 and theirs - ours == set()
