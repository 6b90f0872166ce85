"""examples/ngram_lm.py at a small size, against the same training without rowbank."""

import peft
import pytest
import transformers as hf

from examples import ngram_lm
from tests.public.twins import TOLERANCE, assert_close, values

pytestmark = pytest.mark.models

STEPS = 12


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "LoRA"])
def test_it_equals_its_plain_twin(roomy, tmp_path, monkeypatch, capsys, lora):
    options = ["--rows=5000", f"--steps={STEPS}", *["--lora"] * lora]
    monkeypatch.setattr("sys.argv", ["ngram_lm.py", str(tmp_path), *options])
    monkeypatch.setenv("ROWBANK_SHARDS", ",".join(roomy[:2]))
    ngram_lm.main()
    output = capsys.readouterr().out
    assert f"stopped at step {STEPS // 2}" in output and f"stopped at step {STEPS}" in output

    hf.set_seed(0)
    plain = ngram_lm.NgramLM.from_pretrained(tmp_path / "base")
    start = values(plain)["ngrams.weight"]
    plain = peft.get_peft_model(plain, ngram_lm.lora()) if lora else plain
    arguments = ngram_lm.arguments(tmp_path / "plain", STEPS)
    hf.Trainer(plain, arguments, train_dataset=ngram_lm.sentences()).train()
    found = values(ngram_lm.NgramLM.from_pretrained(tmp_path / "tuned"))
    assert_close(found, values(plain.merge_and_unload() if lora else plain))
    assert (found["ngrams.weight"] - start).abs().max() > 100 * TOLERANCE
