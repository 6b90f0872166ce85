"""The manual's code runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rowbank as rb
from tests.servers import addresses

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    """Blocks titled "sketch" need something that a test lacks, such as other machines."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.programs
@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, servers, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(code_of(page))
    environment = os.environ | {"ROWBANK_SHARDS": ",".join(addresses(servers(2)))}
    run = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs/api.md").read_text()
    names = [*rb.__all__, *rb.optim.__all__, *rb.sharding.__all__, *rb.init.__all__]
    names += [name for name in vars(rb.Cluster) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []


def test_the_architecture_page_names_only_files_that_exist():
    folders = {
        "": [ROOT, ROOT / "client/rowbank", ROOT / "server/rowbank_server"],
        "kernels:": [ROOT / "gpu_kernels/rowbank_kernels"],
        "proto:": [ROOT / "proto/rowbank_proto"],
    }
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`(\w+:)?([\w/]+(?:\.py|/))`", text)
    missing = [
        prefix + path
        for prefix, path in paths
        if not any((folder / path).exists() for folder in folders[prefix])
    ]
    assert len(paths) > 40 and missing == []
