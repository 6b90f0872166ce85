"""`make gpu-check`: the most telling checks first, from a checkout, with no network.

It carries on after a failure, and writes its report as it goes. Only the standard library is
imported here, so that a missing package is reported too.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TRAINER = [*PYTEST, "-m", "trainer", "tests/devices/test_trainer.py"]
VERSIONS = """
import sys, torch, triton, numba, grpc, rocksdict, rowbank
print(sys.version, "torch", torch.__version__, "Triton", triton.__version__, rowbank.__file__)
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU")
"""


def stages(rehearsal):
    """Each one's title, its share of the time, and its arguments for Python."""
    cores = min(max(len(os.sched_getaffinity(0)), 1), 12)
    kernels = [
        f"tests/kernels/test_{name}.py" for name in ("triton", "lookup", "update", "buffers")
    ]
    others = "test_the_output_goes" if rehearsal else "not spilling"
    tiny = ["--tiny"] * rehearsal
    return [
        ("The machine", 2, ["-c", VERSIONS]),
        (
            "The kernels",
            12,
            [*PYTEST, f"-n{cores}", "-k", "triton", *kernels[: 1 if rehearsal else 4]],
        ),
        ("A spilling shard, a kill and plain torch", 8, [*TRAINER, "-k", "spilling"]),
        ("The trainer", 8, [*TRAINER, "-k", others]),
        ("A whole step", 11, ["-m", "benchmarks.gpu_step", *tiny]),
        ("The kernels beside torch's", 10, ["-m", "benchmarks.gpu", "--rounds=2", *tiny]),
    ]


def run(arguments, environment, seconds):
    """Returns the outcome and the output. Whatever it started ends with it."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, "-u", *arguments]
        options = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, start_new_session=True, **options
        )
        try:
            outcome = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            outcome = "FAILED by running out of time"
        log.seek(0)
        return outcome, log.read()[-20_000:].strip()


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    parser.add_argument("--seconds", type=float, default=520, help="for all the checks together")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, under the interpreter")
    given = parser.parse_args()
    deadline, failed = time.monotonic() + given.seconds, False
    with tempfile.TemporaryDirectory() as site, open(given.report, "w") as report:
        folders = [
            site,
            ROOT,
            *(ROOT / name for name in ("client", "server", "proto", "gpu_kernels")),
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
        mode = "KERNELS=triton" if given.rehearse else "DEVICE=cuda"
        environment.update([f"ROWBANK_TEST_{mode}".split("=")])
        todo = stages(given.rehearse)
        if wheels := sorted(map(str, ROOT.glob(".whl/*.whl"))):
            install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", site]
            todo.insert(0, ("The wheels", 2, [*install, *wheels]))
        for at, (title, share, arguments) in enumerate(todo):
            # What one leaves of its time goes to the later ones, and it may borrow as much again.
            left, started = deadline - time.monotonic(), time.monotonic()
            seconds = min(2 * left * share / sum(stage[1] for stage in todo[at:]), left)
            outcome, output = run(arguments, environment, max(seconds, 0))
            failed |= outcome != "passed"
            heading = f"## {title}: {outcome} in {time.monotonic() - started:.0f} s"
            print(f"{heading}\n\n```text\n{output}\n```\n", file=report, flush=True)
            print(heading, output[-1500:], sep="\n", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
