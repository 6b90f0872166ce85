"""`rb.hash_ids`, `rowbank inspect`, and the retrieval example."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import rowbank as rb
from rowbank.cli import app

ROOT = Path(__file__).parents[2]
# The first is the one that xxHash publishes. docs/formats.md lists them all.
VECTORS = {
    "": 0x2D06800538D394C2,
    "a": 0xE6C632B61E964E1F,
    "user:42": 0x9FC1E605FA7174AA,
    "Zürich": 0x0BA44FCC12CCA74E,
}


def test_hashes_never_change():
    signed = np.array(list(VECTORS.values()), np.uint64).view(np.int64).tolist()
    texts = list(VECTORS)
    for given in (texts, np.array(texts), iter(texts), [text.encode() for text in texts]):
        assert rb.hash_ids(given).tolist() == signed
    assert rb.hash_ids([texts[:2], texts[2:]]).tolist() == [signed[:2], signed[2:]]
    assert rb.hash_ids("a").item() == signed[1] and rb.hash_ids([]).dtype == torch.int64
    assert all(
        f"{value:016x}" in (ROOT / "docs/formats.md").read_text() for value in VECTORS.values()
    )


@pytest.mark.parametrize("given", [["a", None], ["a", 3], [["a"], ["b", "c"]], ["\ud800"]])
def test_what_cannot_be_hashed(given):
    with pytest.raises(rb.InvalidInput, match="hash_ids"):
        rb.hash_ids(given)


def test_inspect(connect, cramped, namespace):
    cluster = connect(cramped[:2])
    module = rb.Embedding(cluster, "t", 4, optimizer=rb.optim.SGD(0.0), admit_after=2)
    cluster.table("t").write(
        torch.arange(500), torch.ones(500, 4) * (torch.arange(500) < 300)[:, None]
    )
    for ids in ([0, 1], [0], [0, 900]):
        module(torch.tensor(ids)).sum().backward()
    arguments = ["inspect", "t", "--shards", ",".join(cramped[:2]), "--namespace", namespace]
    report = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert (report["step"], report["rows"], report["awaiting_admission"]) == (3, 500, 1)
    assert sum(report["tiers"].values()) == 500 and report["tiers"]["cold"] > 300
    bins = {k: {b["from"]: b["rows"] for b in own} for k, own in report["histograms"].items()}
    assert bins["norm"] == {0: 200, 2: 300} and bins["age"] == {0: 1, 2: 499}
    assert bins["count"] == {0: 498, 1: 1, 2: 1}
    text = CliRunner().invoke(app, arguments).stdout
    assert re.search(r"admit_after +2", text) and re.search(r"2 to 4 +300 +#{40}", text)
    assert cramped[0] in text or cramped[1] in text


@pytest.mark.programs
def test_the_retrieval_example(tmp_path, roomy):
    """The ratings are made up: each user likes the movies of one of ten genres."""
    chance, lines = random.Random(0), ["userId,movieId,rating,timestamp"]
    for user in range(150):
        liked = chance.sample(range(user % 10, 400, 10), 30)
        lines += [f"{user},{movie},{5 if at % 9 else 1},{at}" for at, movie in enumerate(liked)]
    (tmp_path / "ratings.csv").write_text("\n".join(lines))
    movies = ["movieId,genres", *(f"{movie},g{movie % 10}" for movie in range(400))]
    (tmp_path / "movies.csv").write_text("\n".join(movies))
    done = subprocess.run(
        [sys.executable, ROOT / "examples/retrieval.py", tmp_path],
        env=os.environ | {"ROWBANK_SHARDS": ",".join(roomy[:2])},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    recalls = dict(re.findall(r"^(.+?) +recall@20 (\S+)", done.stdout, re.M))
    assert recalls["topk"] == recalls["plain torch"] == recalls["fp32"]
    assert min(float(recalls[name]) for name in ("topk", "int8")) > 0.5  # By chance it is 0.05.
    assert float(recalls["mirror at step 0"]) < 0.15 and len(recalls) > 8
    assert (tmp_path / "towers-int8.pt").exists()
