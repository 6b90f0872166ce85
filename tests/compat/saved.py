"""Compares runs through their checkpoints, which are read here without any code of rowbank."""

import json

import torch
from safetensors.torch import load_file

COUNTERS = ("step", "horizon", "optimizer_start")


def manifest(path):
    return json.loads((path / "manifest.json").read_text())


def tensors(path, table):
    parts = [load_file(path / part["file"]) for part in table["parts"]]
    return {name: torch.cat([part[name] for part in parts]) for name in (parts or [{}])[0]}


def assert_keeps(found, expected, where):
    """Later releases may add members to a JSON object, but not drop or change one."""
    if where.endswith(".optimizer.settings"):
        found, expected = json.loads(found), json.loads(expected)
    if not isinstance(expected, dict):
        assert found == expected, f"{where} is {found!r}, and should be {expected!r}"
        return
    for key, value in expected.items():
        assert key in found, f"{where} lacks {key}"
        assert_keeps(found[key], value, f"{where}.{key}")


def assert_same(path, expected_path):
    """Check that two checkpoints hold the same settings, counters and rows, bit for bit."""
    found, expected = (
        {table["spec"]["name"]: table for table in manifest(folder)["tables"]}
        for folder in (path, expected_path)
    )
    assert expected and found.keys() == expected.keys()
    for name, table in expected.items():
        for key in ("spec", "slices", "incremental", *COUNTERS):
            assert_keeps(found[name].get(key), table.get(key), f"{name}.{key}")
        ours, theirs = tensors(path, found[name]), tensors(expected_path, table)
        torch.testing.assert_close({name: ours}, {name: theirs}, rtol=0, atol=0)
