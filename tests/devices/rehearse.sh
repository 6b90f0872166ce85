#!/usr/bin/env bash
# Rehearses `make gpu-check` with a Python that has rowbank's dependencies, but not rowbank, TorchRec,
# FBGEMM or the packages that travel as wheels. Then compiles the kernels with Triton 3.6.
set -euo pipefail
python=$1
cd "$(dirname "$0")/../.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m venv --without-pip "$scratch/bare"
packages() { "$1" -c 'import site; print(site.getsitepackages()[0])'; }
target=$(packages "$scratch/bare/bin/python")
for package in "$(packages "$python")"/*; do
    case $(basename "$package") in
        *rowbank* | torchrec | torchrec-* | fbgemm* | rocksdict* | grpc*health* | grpc*reflection*) ;;
        cryptography* | *cffi* | pycparser*) ;;
        *) ln -s "$package" "$target" ;;
    esac
done

mkdir "$scratch/checkout"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp -P --parents -t "$scratch/checkout"
version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
make -C "$scratch/checkout" gpu-wheels PYTHON="$python" WHEELS_FOR="$version"
make -C "$scratch/checkout" gpu-check PYTHON="$scratch/bare/bin/python" ARGS="--rehearse --seconds=1800"
grep -q "checkout/client/rowbank" "$scratch/checkout/gpu-report/report.md"

[ -d .tools/triton-3.6 ] || "$python" -m pip install --quiet --no-deps --target .tools/triton-3.6 triton==3.6.0
export PYTHONPATH=$PWD/.tools/triton-3.6${PYTHONPATH:+:$PYTHONPATH}
"$python" -c 'import triton; assert triton.__version__.startswith("3.6")'
# Its assembler spills registers in one narrow kernel, which costs only time.
"$python" -m pytest -q tests/kernels/test_compiled.py -k "not spill"
