"""Tables of over 1 GiB in transformers' folders and under its Trainer.

Run as a program, this does the work in a process whose memory can be measured.
"""

import re
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors import safe_open

import rowbank as rb
import rowbank.transformers as rbt
from examples import ngram_lm
from tests.models.test_programs import run
from tests.servers import addresses

pytestmark = [pytest.mark.large, pytest.mark.timeout(1200)]

ROWS, WIDTH, MIB = 1 << 21, 256, 1 << 20


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "files"
    shutil.rmtree(tmp_path, ignore_errors=True)


def measured(servers, *arguments):
    job = ("-m", "tests.public.test_transformers_large", *arguments)
    print(output := run(*job, shards=addresses(servers(2, hot_memory="256MiB"))))
    return output, int(re.findall(r"grew by (\d+) MiB", output)[0]) * MIB


def table_in(folder):
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            if "ngrams.weight" in set(tensors.keys()):
                return tensors.get_tensor("ngrams.weight")
    raise AssertionError(f"{folder} has no table")


def test_a_table_of_2_gib_goes_in_and_out(folder, servers):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=64, num_hidden_layers=1, ngram_rows=ROWS, **sizes)
    ngram_lm.NgramLM(config).save_pretrained(folder / "in")
    assert measured(servers, "copy", folder)[1] < 512 * MIB
    original = table_in(folder / "in")
    loaded = ngram_lm.NgramLM.from_pretrained(folder / "out").ngrams.weight
    assert original.nbytes == 2 << 30
    assert torch.equal(loaded.view(torch.int32), original.view(torch.int32))


@pytest.mark.parametrize("options", [[], ["--lora"]], ids=["whole", "LoRA"])
def test_the_example(folder, servers, options):
    output, growth = measured(servers, "example", folder, *options)
    assert "stopped at step 30" in output and "stopped at step 60" in output
    assert table_in(folder / "tuned").nbytes > 1 << 30 > growth  # So it never held the table.

    words = torch.stack([row["input_ids"] for row in ngram_lm.sentences()])
    model = ngram_lm.NgramLM.from_pretrained(folder / "tuned")
    with torch.no_grad():
        loss = model(words, words).loss.item()
        model.ngrams = ngram_lm.NgramLM.from_pretrained(folder / "base").ngrams
        untrained = model(words, words).loss.item()
    print(f"loss {loss:.3f}, and {untrained:.3f} with the table as it was")
    assert loss < untrained - 0.3


def memory(kind):
    return int(re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def copy(folder):
    with rb.connect() as cluster:
        started = time.monotonic()
        model = rbt.from_pretrained(ngram_lm.NgramLM, folder / "in", cluster, include="ngrams")
        loaded = time.monotonic()
        rbt.save_pretrained(model, folder / "out")
        print(f"in: {loaded - started:.1f} s, out: {time.monotonic() - loaded:.1f} s")


if __name__ == "__main__":
    before, began, work = memory("VmRSS"), time.monotonic(), sys.argv.pop(1)
    copy(Path(sys.argv[1])) if work == "copy" else ngram_lm.main()
    growth = (memory("VmHWM") - before) // MIB
    print(f"the process grew by {growth} MiB in {time.monotonic() - began:.0f} s")
