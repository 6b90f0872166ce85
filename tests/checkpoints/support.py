"""A small model with seeded batches, and ways to compare checkpoints without rowbank."""

import json

import torch
import xxhash
from safetensors.torch import load_file

import rowbank as rb

ROWS, DIM = 60, 6


def make_bags(cluster, optimizer=None, items=None, users=None, **options):
    tables = [
        rb.Table("items", DIM, num_embeddings=ROWS, **items or {}),
        rb.Table("users", DIM, **users or {}),
    ]
    optimizer = optimizer or rb.optim.Adam(lr=0.05, eps=1e-3)
    return rb.EmbeddingBagCollection(cluster, tables, optimizer=optimizer, **options)


def batch(step):
    """Few ids of many, so that rows go untouched for a while. Some users' ids are negative."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(ROWS, (2, 12), generator=generator)
    ids[1] = (ids[1] - 20) * 2**56
    features = rb.JaggedBatch(["items", "users"], ids.flatten(), torch.full((8,), 3))
    return features, torch.randn(4, 2 * DIM, generator=generator)


def train(bags, steps):
    """The gradient does not depend on the rows, so the results are the same bit for bit."""
    for step in steps:
        features, gradient = batch(step)
        bags(features).values().backward(gradient)


def manifest(path):
    return json.loads((path / "manifest.json").read_text())


def reseal(path, body):
    """Write an edited manifest with a checksum that fits it, as manifest.py defines it."""
    body.pop("checksum", None)
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    body["checksum"] = xxhash.xxh3_64_hexdigest(text.encode())
    (path / "manifest.json").write_text(json.dumps(body))


def contents(path):
    """Each table's counters and tensors, read with the safetensors library."""
    tables = {}
    for table in manifest(path)["tables"]:
        parts = [load_file(path / part["file"]) for part in table["parts"]]
        found = {name: torch.cat([p[name] for p in parts]) for name in (parts or [{}])[0]}
        counters = [table.get(name, 0) for name in ("step", "horizon", "optimizer_start")]
        tables[table["spec"]["name"]] = found | {"counters": torch.tensor(counters)}
    return tables


def everything(cluster, folder):
    cluster.save(folder / "everything")
    return contents(folder / "everything")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
