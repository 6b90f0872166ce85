"""The checks for a borrowed GPU: the most telling checks first, from a checkout, with no network.

It carries on after a failure, and writes its report as it goes. Only the standard library is
imported here, so that a missing package is reported too.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTEST = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
TRAINER = [*PYTEST, "-m", "trainer", "tests/devices/test_trainer.py"]
FOLLOWED = [*PYTEST, "-m", "trainer", "tests/devices/test_followed.py"]
# Processes that started together would each compile all of this.
COMPILE = """
import rowbank.exchange.sums, rowbank_server.shard.handlers, torch
from rowbank_kernels.cpu.backend import CpuKernels
CpuKernels().prepare(1, 0, 0)
if torch.cuda.is_available():
    from rowbank_kernels.triton import TritonKernels
    TritonKernels("cuda").prepare(16, 0, 0)
"""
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
        ("Compiling", 8, ["-c", COMPILE]),
        (
            "The kernels",
            10,
            [*PYTEST, f"-n{cores}", "-k", "triton", *kernels[: 1 if rehearsal else 4]],
        ),
        ("A followed model", 10, [*FOLLOWED, "-k", "topk" if rehearsal else "not two_ranks"]),
        ("A spilling shard, a kill and plain torch", 5, [*TRAINER, "-k", "spilling"]),
        ("A whole step", 10, ["-m", "benchmarks.gpu_step", *tiny]),
        ("Two ranks", 5, [*FOLLOWED, "-k", "two_ranks"]),
        ("Modules with a rule", 6, [*TRAINER, "-k", others]),
        ("The kernels beside torch's", 6, ["-m", "benchmarks.gpu", "--rounds=2", *tiny]),
    ]


def missing_wheels():
    needed = re.findall(r"^([\w-]+)==", (ROOT / "requirements/gpu-check.txt").read_text(), re.M)
    return [name for name in needed if not any(ROOT.glob(f".whl/{name.replace('-', '_')}-*.whl"))]


def run(arguments, environment, seconds, folder):
    """Returns the outcome. Whatever it started ends with it, and its logs go to the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, open(folder / "output.log", "w") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", *arguments],
            cwd=ROOT,
            env=environment | {"TMPDIR": scratch},
            start_new_session=True,
            stdout=log,
            stderr=log,
            stdin=subprocess.DEVNULL,
        )
        try:
            outcome = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGABRT)  # It prints where each of its threads is.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            outcome = "FAILED by running out of time"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for path in Path(scratch).rglob("*.log"):
            if not (path.is_symlink() or path.stem.isdigit()):  # Those are the shards' data.
                shutil.copy(path, folder / "-".join(path.relative_to(scratch).parts[-2:]))
    return outcome


def main():
    parser = argparse.ArgumentParser(prog="python3 -m tests.devices.gpu_check", description=__doc__)
    report = ROOT / "gpu-report/report.md"
    parser.add_argument("--report", type=Path, default=report, help="the logs go beside it")
    parser.add_argument("--seconds", type=float, default=540, help="for all the checks together")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, under the interpreter")
    given = parser.parse_args()
    if missing := missing_wheels():
        sys.exit(
            f"{ROOT / '.whl'} has no wheel of {', '.join(missing)}. Run `make gpu-wheels` where"
            " there is a network, and bring that folder along"
        )
    deadline, failed = time.monotonic() + given.seconds, False
    given.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site, open(given.report, "w") as report:
        folders = [
            site,
            ROOT,
            *(ROOT / name for name in ("client", "server", "proto", "gpu_kernels")),
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
        # With bounds checks, the tests would compile kernels of their own.
        environment |= {"NUMBA_BOUNDSCHECK": "0"}
        environment |= {f"{name}_CACHE_DIR": f"{site}/{name}" for name in ("NUMBA", "TRITON")}
        mode = "KERNELS=triton" if given.rehearse else "DEVICE=cuda"
        environment.update([f"ROWBANK_TEST_{mode}".split("=")])
        install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", site]
        todo = [("The wheels", 2, [*install, *map(str, ROOT.glob(".whl/*.whl"))])]
        todo += stages(given.rehearse)
        share_seconds = given.seconds / sum(share for _, share, _ in todo)
        for at, (title, _, arguments) in enumerate(todo):
            # It has whatever the earlier ones left over, and takes nothing from the later ones.
            started, owed = time.monotonic(), share_seconds * sum(own[1] for own in todo[at + 1 :])
            folder = given.report.parent / f"{at}-{'-'.join(re.findall('[a-z]+', title.lower()))}"
            outcome = run(arguments, environment, max(deadline - started - owed, 0), folder)
            failed |= outcome != "passed"
            heading = f"## {title}: {outcome} in {time.monotonic() - started:.0f} s"
            output = (folder / "output.log").read_text(errors="replace").strip()
            text = f"The logs are in {folder.name}/.\n\n```text\n{output[-6000:]}\n```"
            print(f"{heading}\n\n{text}\n", file=report, flush=True)
            print(heading, output[-1000:], sep="\n", flush=True)
            if failed and at <= 1:
                sys.exit("Nothing else can run without those packages.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
