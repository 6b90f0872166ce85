"""The harness for a borrowed GPU, with stages that need none."""

import sys

import pytest

from tests.devices import gpu_check


def check(monkeypatch, tmp_path, *arguments):
    monkeypatch.setattr(sys, "argv", ["-", f"--report={tmp_path}/new/report.md", *arguments])
    with pytest.raises(SystemExit) as end:
        gpu_check.main()
    return end.value.code


def test_it_stops_at_once_without_its_wheels(monkeypatch, tmp_path):
    (tmp_path / "requirements").symlink_to(gpu_check.ROOT / "requirements")
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    assert "no wheel of rocksdict, grpcio-health" in check(monkeypatch, tmp_path)
    assert not (tmp_path / "new").exists()


def test_a_stage_that_hangs_leaves_its_place_and_logs_and_the_next_its_time(monkeypatch, tmp_path):
    hang = "import os, time; os.system('printf up > $TMPDIR/shard0.log'); time.sleep(99)"
    stages = [("Up", 1, ["-c", ""]), ("Hang", 1, ["-c", hang]), ("Last", 9, ["-c", "print(6 * 7)"])]
    run = gpu_check.run
    monkeypatch.setattr(gpu_check, "stages", lambda _: stages)
    monkeypatch.setattr(gpu_check, "missing_wheels", list)
    monkeypatch.setattr(
        gpu_check, "run", lambda a, *rest: run(["-c", ""] if "pip" in a else a, *rest)
    )
    assert check(monkeypatch, tmp_path, "--seconds=10")
    report = (tmp_path / "new/report.md").read_text()
    assert "Hang: FAILED by running out of time" in report and 'File "<string>", line 1' in report
    assert "Last: passed" in report and "42" in report
    assert (tmp_path / "new/2-hang/shard0.log").read_text() == "up"
