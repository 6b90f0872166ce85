"""`rowbank status` and `cluster.stats()`."""

import json
import queue
import signal
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

import rowbank as rb
from rowbank.cli import app
from tests.operations.support import clean_environment, eventually, free_address, train

# A test run in the background would pass on its indifference to Ctrl-C.
INTERRUPTIBLE = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
import rowbank.__main__
"""


def status(*arguments, exit_code=0, charset="utf-8", **variables):
    runner = CliRunner(charset=charset)
    result = runner.invoke(app, ["status", *arguments], env=variables, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stdout


def test_it_prints_shards_and_tables(cramped, connect, namespace):
    cluster = connect(cramped[:2])
    train(cluster, rows=2000, steps=3)
    lines = [line.split() for line in status(ROWBANK_SHARDS=",".join(cramped[:2])).splitlines()]

    assert [line[:2] for line in lines[:3]] == [
        ["shard", "state"],
        *([a, "up"] for a in cramped[:2]),
    ]
    (row,) = (line for line in lines if line[:1] == [namespace])
    assert row[1:4] == ["items", "3", "2,000"]
    hot, cold = (int(cell.replace(",", "")) for cell in row[4:])
    assert hot + cold == 2000 and cold > hot


def test_json_has_what_python_has(cluster, namespace):
    train(cluster, steps=2)
    printed = json.loads(status("--shards", ",".join(cluster.addresses), "--json"))
    stats = cluster.stats()

    table = {"step": 2, "rows": 100, "hot_rows": 100, "warm_rows": 0, "cold_rows": 0}
    assert printed["namespaces"][namespace] == stats["tables"] == {"items": table}
    assert printed.keys() == stats.keys()
    for theirs, ours in zip(printed["shards"], stats["shards"], strict=True):
        assert theirs.keys() == ours.keys() and theirs["identity"] == ours["identity"]


def test_it_fences_no_trainer(roomy, connect):
    cluster = connect(roomy[3:], namespace="default")
    train(cluster, "watched")
    status("--shards", roomy[3])
    train(cluster, "watched")
    assert cluster.table("watched").step == 2
    cluster.drop_table("watched")


def test_names_are_inert(cluster, namespace):
    train(cluster, "\x1b]0;title\x07[bold]:smile:\n\u202e\x9b表")
    arguments = ("--shards", ",".join(cluster.addresses))

    text = status(*arguments)
    assert r"\x1b]0;title\x07[bold]:smile:\n\u202e\x9b表" in text
    assert text.replace("\n", "").isprintable()
    assert r"\x9b\u8868" in status(*arguments, charset="ascii")
    assert status(*arguments, "--json").replace("\n", "").isprintable()


def test_a_shard_that_is_down_is_reported_and_not_awaited(cluster, namespace, caplog):
    train(cluster)
    dead = free_address()
    # The timeout is far beyond the test's own, so it cannot have been waited for.
    shards = ",".join([*cluster.addresses, dead])
    text = status("--shards", shards, "--timeout", "100000", exit_code=1)

    assert [dead, "down"] in [line.split() for line in text.splitlines()]
    assert f"shard {dead} is not serving" in text and "refused" in text
    assert namespace in text and "not counted" in text
    assert not caplog.records


def test_a_shard_listed_twice_is_counted_once(roomy, connect, namespace):
    train(connect(roomy[:1]))
    again = roomy[0].replace("127.0.0.1", "localhost")
    stats = json.loads(status("--shards", f"{roomy[0]},{again}", "--json", exit_code=1))
    assert stats["namespaces"][namespace]["items"]["rows"] == 100
    assert f"{again} is the same shard as {roomy[0]}" in stats["shards"][1]["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "ROWBANK_SHARDS"),
        (["--shards", "localhost"], "is not HOST:PORT"),
        (["--shards", "127.0.0.1:1", "--interval", "0"], "--interval"),
        (["--shards", "127.0.0.1:1", "--timeout", "nan"], "timeout"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(rb.InvalidInput, match=message):
        status(*arguments, ROWBANK_SHARDS="")


def test_watching_follows_a_shard_through_a_hang_a_crash_and_a_restart(servers, connect):
    (server,) = servers(hot_memory="1MiB")
    cluster = connect([server.address], timeout=60)
    options = ["--watch", "--json", "--interval", "0.1", "--timeout", "2"]
    watcher = subprocess.Popen(
        [sys.executable, "-c", INTERRUPTIBLE, "status", *options],
        env=clean_environment(ROWBANK_SHARDS=server.address),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    lines = queue.Queue()
    threading.Thread(target=lambda: [lines.put(line) for line in watcher.stdout]).start()

    def report():
        return json.loads(lines.get(timeout=120))["shards"][0]

    try:
        eventually(lambda: report().get("hot_budget_bytes") == 1 << 20)
        server.freeze()
        eventually(lambda: "did not answer within 2 s" in report().get("error", ""))
        server.kill()
        eventually(lambda: "refused" in report().get("error", ""))
        assert not cluster.stats()["shards"][0]["up"]
        server.start(hot_memory="2MiB")
        eventually(lambda: report().get("hot_budget_bytes") == 2 << 20)
        assert eventually(lambda: cluster.stats()["shards"][0]["up"])
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(60) == 0
    finally:
        watcher.kill()
        watcher.wait()
