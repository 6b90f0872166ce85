"""pyproject.toml gives the version, and whatever repeats it agrees."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_image_tag_is_the_version():
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/**/*")]
    texts = [path.read_text() for path in files if path.is_file()]
    tags = {tag for text in texts for tag in re.findall(r"rowbank:(\d+\.\d+\.\d+)", text)}
    assert tags == {version}
