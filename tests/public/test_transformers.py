"""Models from transformers, its ways of saving and growing them, and its Trainer."""

import pytest
import safetensors.torch
import torch
import transformers as hf

from tests.public.twins import (
    adagrad,
    adamw,
    assert_close,
    assert_trains_alike,
    assert_trains_alike_under_a_rule,
    assert_twins,
    built,
    every_rule_mode,
    momentum,
    sgd,
    train,
    values,
)

pytestmark = pytest.mark.models

WORDS, WIDTH, LENGTH = 300, 16, 8
SPECIAL = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 32, **SPECIAL}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": LENGTH}


def gpt2():
    sizes = {"n_positions": LENGTH, "n_embd": WIDTH, "n_layer": 1, "n_head": 2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=WORDS, **sizes, **SPECIAL))


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=False))


def bart():
    """Its embedding modules are subclasses with their own `forward`, and three share a weight."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = hf.BartConfig(vocab_size=WORDS, d_model=WIDTH, max_position_embeddings=LENGTH, **sizes)
    return hf.BartForConditionalGeneration(config)


def words(model):
    tokens = torch.randint(model.config.vocab_size, (8, LENGTH))
    return model(input_ids=tokens, labels=tokens).loss


CASES = [(gpt2, adamw), (gpt2, momentum), (bert, adagrad), (llama, sgd), (bart, adagrad)]
CASES += [(build, adamw) for build in (bert, llama, bart)]


@pytest.mark.parametrize(("build", "optimizer"), CASES)
def test_a_model_trains_like_its_twin(fresh, build, optimizer):
    assert_trains_alike(fresh(), build, words, optimizer)


@every_rule_mode
@pytest.mark.parametrize("build", [gpt2, bert, llama, bart])
def test_a_model_trains_under_a_rule(fresh, build, fused):
    assert_trains_alike_under_a_rule(fresh(), build, words, fused)


@pytest.mark.parametrize("build", [gpt2, llama])
def test_saving_and_generating(fresh, build, tmp_path):
    model, plain = assert_trains_alike(fresh(), build, words, sgd)
    files = {}
    for name, twin in {"model": model, "plain": plain}.items():
        twin.save_pretrained(tmp_path / name)
        files[name] = safetensors.torch.load_file(tmp_path / name / "model.safetensors")
    assert_close(files["model"], files["plain"])
    assert_close(values(type(plain).from_pretrained(tmp_path / "model")), values(plain))

    safetensors.torch.save_model(model, tmp_path / "direct.safetensors")
    other = built(build, fresh("second"), seed=1)
    safetensors.torch.load_model(other, tmp_path / "direct.safetensors")
    assert_close(values(other), values(plain))

    prompt = torch.tensor([[5, 6, 7]])
    assert torch.equal(*(twin.eval().generate(prompt, max_new_tokens=4) for twin in (other, plain)))


@pytest.mark.parametrize("build", [gpt2, llama])
def test_a_vocabulary_grows(fresh, build):
    cluster = fresh()
    model, plain = assert_trains_alike(cluster, build, words, sgd)
    for twin in (plain, model):
        torch.manual_seed(1)
        twin.resize_token_embeddings(WORDS + 40)
        start = values(twin)
        train(twin, words, sgd(twin.parameters()), range(6, 12))
    assert_twins(model, plain, start, cluster)
    assert WORDS + 40 in [cluster.table(name).config.num_embeddings for name in cluster.tables()]


def test_the_trainer_stops_and_resumes(fresh, tmp_path):
    tokens = torch.randint(WORDS, (64, LENGTH))

    def fit(model, name, resume=None):
        """Returns the norm of each step's gradient. AdamW is the Trainer's own choice."""
        arguments = hf.TrainingArguments(
            tmp_path / name,
            max_steps=8,
            save_steps=3,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            max_grad_norm=0.2,
            learning_rate=0.01,
            warmup_steps=2,
            lr_scheduler_type="cosine",
            weight_decay=0.1,
            adam_epsilon=1e-3,
            logging_steps=1,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in tokens]
        trainer = hf.Trainer(model, arguments, train_dataset=data)
        trainer.train(resume_from_checkpoint=resume)
        return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]

    plain, first, second = built(gpt2), fresh(), fresh("second")
    start, norms = values(plain), fit(plain, "plain")
    assert len(norms) == 8 and min(norms) > 0.4  # Every step was clipped.

    model = built(gpt2, first)
    assert_close(fit(model, "first"), norms)
    assert_twins(model, plain, start, first)

    resumed = built(gpt2, second, seed=1)
    assert_close(fit(resumed, "second", str(tmp_path / "first" / "checkpoint-3")), norms)
    assert_twins(resumed, plain, start, second)
