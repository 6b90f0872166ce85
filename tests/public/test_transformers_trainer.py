"""`Trainer` with rowbank's callback, on tables that may not be fetched whole.

Run as a program, this is a job of several ranks.
"""

import copy
import os
import shutil
import sys
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf

import rowbank as rb
import rowbank.transformers as rbt
from examples.ngram_lm import NgramLM
from rowbank.checkpoint.files import Draft
from rowbank.parameters import is_remote, table
from tests.models.test_programs import TORCHRUN, run
from tests.public.test_transformers import LENGTH, SIZES, WORDS, llama
from tests.public.test_transformers_files import qwen
from tests.public.twins import TOLERANCE, assert_close, built

pytestmark = pytest.mark.models

ROWS = 3000
LIMIT = 4 * 16 * (ROWS - 1)  # On fetching the table whole.
TOKENS = torch.randint(WORDS, (80, LENGTH), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


class Killed(BaseException):
    pass


class KillAt(hf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Killed


def write_base(folder):
    config = hf.LlamaConfig(**SIZES, ngram_rows=ROWS, use_cache=False)
    built(lambda: NgramLM(config)).save_pretrained(folder / "base")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_WHOLE_BYTES", LIMIT)
    write_base(tmp_path)
    return tmp_path


def load(folder, cluster=None, lora=None, **options):
    """The model, or without a cluster its plain twin. `lora` says what becomes of the table."""
    if cluster:
        model = rbt.from_pretrained(NgramLM, folder / "base", cluster, include="ngrams", **options)
    else:
        model = NgramLM.from_pretrained(folder / "base")
    if lora:
        torch.manual_seed(1)
        copied = ["ngrams"] if lora == "copied" else None
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=copied)
        model = (
            rbt.get_peft_model(model, config, cluster)
            if cluster
            else peft.get_peft_model(model, config)
        )
        if lora == "unfrozen":
            model.ngrams.requires_grad_(True)
    return model


def trainer_of(model, output, cluster=None, callbacks=(), **changes):
    settings = {"max_steps": 8, "save_steps": 3, "logging_steps": 100, "max_grad_norm": 0.2}
    settings |= {"learning_rate": 0.01, "weight_decay": 0.1, "adam_epsilon": 1e-3}
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    settings |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    return hf.Trainer(
        model,
        hf.TrainingArguments(str(output), **settings | changes),
        train_dataset=DATA[:64],
        eval_dataset=DATA[64:],
        callbacks=[*callbacks, *([rbt.CheckpointTables(cluster)] if cluster else [])],
    )


def fit(folder, cluster=None, resume=None, lora=None, **changes):
    output = folder / ("run" if cluster else "plain")
    trainer = trainer_of(load(folder, cluster, lora), output, cluster, **changes)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def killed(step, *args, **options):
    with pytest.raises(Killed):
        fit(*args, callbacks=[KillAt(step)], **options)


def weights(model):
    return {
        key: torch.cat([part.clone() for part in value.split(1000)]) if is_remote(value) else value
        for key, value in model.state_dict().items()
    }


def assert_alike(trainer, plain, folder):
    assert_close(found := weights(trainer.model), weights(plain.model))
    start = safetensors.torch.load_file(folder / "base/model.safetensors")["ngrams.weight"]
    moves = [(own - start).abs().max() for key, own in found.items() if "ngrams" in key]
    assert max(moves) > 100 * TOLERANCE


def checkpoints(folder):
    return sorted(int(own.name.partition("-")[2]) for own in folder.glob("run/checkpoint-*"))


def test_a_job_that_dies_before_and_after_a_checkpoint(fresh, folder):
    plain, limit = fit(folder), {"save_total_limit": 2, "resume": True}
    killed(2, folder, fresh(), **limit)
    killed(5, folder, fresh(), **limit)
    assert_alike(fit(folder, fresh(), **limit), plain, folder)
    assert checkpoints(folder) == [6, 8]
    for name in ("model.safetensors", "optimizer.pt"):
        ours, theirs = (folder / own / "checkpoint-6" / name for own in ("run", "plain"))
        assert ours.stat().st_size < theirs.stat().st_size - LIMIT

    elsewhere = fit(folder, fresh("second"), str(folder / "run/checkpoint-6"))
    assert_alike(elsewhere, plain, folder)
    elsewhere.train(str(folder / "run/checkpoint-6"))  # This trainer's optimizer has stepped.
    assert_alike(elsewhere, plain, folder)
    elsewhere.save_model(folder / "final")
    assert_close(weights(NgramLM.from_pretrained(folder / "final")), weights(plain.model))
    assert (folder / "final/training_args.bin").exists()


@pytest.mark.parametrize("step", [3, 6])
@pytest.mark.parametrize("victim", [(hf.TrainerState, "save_to_json"), (Draft, "commit")])
def test_a_save_that_is_killed(fresh, folder, monkeypatch, victim, step):
    calls, own = [], getattr(*victim)

    def die(*args):
        calls.append(args)
        if len(calls) == step // 3:
            raise Killed
        own(*args)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(*victim, die)
        fit(folder, fresh(), save_total_limit=1)
    assert checkpoints(folder) == list(range(3, step + 1, 3))
    with pytest.raises(rb.CheckpointError, match="its save was interrupted"):
        fit(folder, fresh(), str(folder / f"run/checkpoint-{step}"))
    assert_alike(fit(folder, fresh(), True, save_total_limit=1), fit(folder), folder)
    assert checkpoints(folder) == [8]


def test_a_mistyped_folder_loses_nothing(fresh, folder):
    killed(4, folder, cluster := fresh())
    trainer = trainer_of(load(folder, cluster), folder / "rnu", cluster)
    with pytest.raises(rb.Error, match="saved"):
        trainer.train(resume_from_checkpoint=True)
    assert cluster.table("ngrams").step == 4


@pytest.mark.parametrize("lora", [None, "copied"])
def test_the_best_model_is_loaded(fresh, folder, lora):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 3}
    best |= {"save_total_limit": 1, "lora": lora, "label_names": ["labels"]}
    best |= {"metric_for_best_model": "samples", "greater_is_better": False}

    class Worsening(hf.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_samples"] = state.global_step

    plain, trainer = (fit(folder, own, callbacks=[Worsening()], **best) for own in (None, fresh()))
    assert checkpoints(folder) == [3] and trainer.state.global_step == 8
    assert_alike(trainer, plain, folder)


def test_checkpoints_of_the_model_alone(fresh, folder):
    """Resuming from one starts the optimizer again, for the table too."""
    twins = []
    for cluster in (fresh(), None):
        killed(5, folder, cluster, save_only_model=True)
        twins.append(fit(folder, cluster, True, save_only_model=True))
    assert_alike(*twins, folder)


def test_a_checkpoint_from_before_rowbank(fresh, folder):
    plain = fit(folder)
    assert_alike(fit(folder, fresh(), str(folder / "plain/checkpoint-3")), plain, folder)


@pytest.mark.parametrize("lora", ["frozen", "unfrozen", "copied"])
def test_adapters(fresh, folder, lora):
    plain = fit(folder, lora=lora)
    killed(2, folder, fresh(), True, lora=lora)
    killed(5, folder, fresh(), True, lora=lora)
    trainer = fit(folder, cluster := fresh(), True, lora=lora)
    assert_close(weights(trainer.model), expected := weights(plain.model))
    steps = {name: cluster.table(name).step for name in cluster.tables()}
    trained = {"frozen": {}, "unfrozen": {"ngrams": 8}, "copied": {"ngrams.default": 8}}[lora]
    assert steps == {"ngrams": 0} | trained
    parts = (folder / "run/checkpoint-6/tables").glob("*/table*-part00000.safetensors")
    assert len(list(parts)) == len(trained)

    trainer.save_model(folder / "adapter")
    file = safetensors.torch.load_file(folder / "adapter/adapter_model.safetensors")
    assert sum("ngrams" in key for key in file) == len(trained)
    assert_close(
        weights(peft.PeftModel.from_pretrained(load(folder), folder / "adapter")), expected
    )
    rbt.save_pretrained(trainer.model.merge_and_unload(), folder / "merged")
    merged = weights(plain.model.merge_and_unload())
    assert_close(weights(NgramLM.from_pretrained(folder / "merged")), merged)


def test_a_copied_table_with_a_tied_head(fresh, tmp_path):
    def tied():
        return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True))

    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["embed_tokens", "lm_head"])
    with pytest.warns(UserWarning, match="tie"):
        plain = peft.get_peft_model(built(tied), copy.deepcopy(config))
        model = rbt.get_peft_model(built(tied, cluster := fresh()), config, cluster)
    trainer_of(plain, tmp_path / "plain").train()
    trainer_of(model, tmp_path / "run", cluster).train()
    assert_close(weights(model), weights(plain))
    assert cluster.table("model.embed_tokens.default").step == 8


def test_a_model_whose_files_have_other_keys(fresh, tmp_path):
    """Its table is stored in pieces, and its experts one by one."""
    built(qwen).save_pretrained(tmp_path / "base")

    def trainer(*callbacks):
        model = rbt.from_pretrained(hf.AutoModelForCausalLM, tmp_path / "base", cluster := fresh())
        return trainer_of(model, tmp_path / "run", cluster, callbacks, max_steps=5)

    plain = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    trainer_of(plain, tmp_path / "plain", max_steps=5).train()
    with pytest.raises(Killed):
        trainer(KillAt(4)).train()
    (resumed := trainer()).train(resume_from_checkpoint=True)
    assert_close(weights(resumed.model), weights(plain))


def test_an_adapter_that_transformers_added(fresh, folder):
    model = load(folder, cluster := fresh())
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"]))
    model.ngrams.requires_grad_(True)
    trainer_of(model, folder / "run", cluster, max_steps=2).train()
    rbt.save_pretrained(model, folder / "adapter")
    assert_close(weights(NgramLM.from_pretrained(folder / "adapter")), weights(model))


def test_a_copied_table_keeps_its_rule_and_settings(fresh, folder):
    options = {"optimizer": rb.optim.SGD(lr=0.5), "overrides": {"ngrams": {"seed": 7}}}
    model = load(folder, cluster := fresh(), "copied", **options)
    before = weights(model)
    model(TOKENS, TOKENS).loss.backward()
    changed = [key for key, own in weights(model).items() if not torch.equal(own, before[key])]
    assert changed == ["base_model.model.ngrams.modules_to_save.default.weight"]
    assert cluster.table("ngrams.default").config.seed == 7


class Bare(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(ROWS, 16), torch.nn.Linear(16, WORDS)

    def forward(self, input_ids, labels):
        scores = self.head(self.words(input_ids * 7)).flatten(0, 1)
        return {"loss": torch.nn.functional.cross_entropy(scores, labels.flatten())}


@pytest.mark.parametrize("rows", [ROWS, None])
def test_a_module_that_is_not_from_transformers(fresh, folder, rows):
    def trainer(*callbacks):
        model = built(Bare, cluster := fresh(), overrides={"words": {"num_embeddings": rows}})
        return trainer_of(model, folder / "run", cluster, callbacks)

    (plain := trainer_of(built(Bare), folder / "plain")).train()
    with pytest.raises(Killed):
        trainer(KillAt(5)).train()
    (resumed := trainer()).train(resume_from_checkpoint=True)
    assert_close(weights(resumed.model), weights(plain.model))
    if rows:
        resumed.save_model(folder / "final")
        found = safetensors.torch.load_file(folder / "final/model.safetensors")
        assert_close(found, weights(plain.model))


def test_what_does_not_suit_a_checkpoint_is_refused(fresh, folder):
    killed(4, folder, cluster := fresh())
    saved = str(folder / "run/checkpoint-3")
    other = rbt.from_pretrained(
        NgramLM, folder / "base", second := fresh("second"), exclude="ngrams"
    )
    with pytest.raises(rb.CheckpointError, match="has table 'ngrams', and this model does not"):
        trainer_of(other, folder / "other", second).train(saved)
    with pytest.raises(rb.InvalidInput, match="on another connection"):
        trainer_of(other, folder / "other", cluster).train()
    with pytest.raises(rb.InvalidInput, match="no table on the shards"):
        trainer_of(built(llama), folder / "other", cluster).train()
    both = rbt.from_pretrained(NgramLM, folder / "base", third := fresh("third"))
    with pytest.raises(rb.CheckpointError, match="lacks table 'model.embed_tokens'"):
        trainer_of(both, folder / "other", third).train(saved)
    shutil.rmtree(Path(saved, "tables"))
    with pytest.raises(rb.CheckpointError, match="or they were removed"):
        fit(folder, cluster, saved)


def test_without_the_callback(fresh, folder):
    cluster = fresh()
    with pytest.raises(rb.InvalidInput, match="table 'ngrams' does not fit.*CheckpointTables"):
        trainer_of(load(folder, cluster), folder / "run").train()
    assert cluster.table("ngrams").step == 0
    trainer_of(load(folder, cluster, "frozen"), folder / "run").train()
    assert checkpoints(folder) == [3, 6, 8]
    trainer_of(load(folder, cluster), folder / "unsaved", save_strategy="no").train()
    assert cluster.table("ngrams").step == 8


REFUSED = """
import sys, torch, rowbank as rb
assert "transformers" not in sys.modules
import transformers as hf
model = torch.nn.ModuleDict({"grams": torch.nn.Embedding(10**8, 8, device="meta")})
model = rb.offload(model, rb.connect(namespace=sys.argv[2]))
arguments = hf.TrainingArguments(sys.argv[1], use_cpu=True, report_to="none")
try:
    hf.Trainer(model, arguments, train_dataset=[{"input_ids": 1}]).train()
except rb.InvalidInput as error:
    print(error, "rowbank.transformers" in sys.modules)
"""


def test_a_program_that_never_imports_the_callback_is_told_of_it(cramped, namespace, tmp_path):
    output = run("-c", REFUSED, tmp_path, namespace, shards=cramped[:2])
    assert "table 'grams' does not fit" in output and output.split()[-1] == "False"


def test_two_ranks(cramped, namespace, folder):
    job = ("-m", "tests.public.test_transformers_trainer", folder, namespace)
    output = run(*TORCHRUN, *job, shards=cramped[:2])
    assert "rank 0 agrees" in output and "rank 1 agrees" in output


def job(root, namespace):
    """The first model is loaded before `Trainer` has started the process group."""
    table.MAX_WHOLE_BYTES = LIMIT
    for lora in (None, "copied"):
        folder, cluster = root / str(lora), rb.connect(namespace=f"{namespace}-{lora}")
        options = {"lora": lora, "save_total_limit": 1, "ddp_find_unused_parameters": False}
        killed(2, root, cluster, True, **options)
        killed(5, root, cluster, True, **options)
        trainer, plain = fit(root, cluster, True, **options), fit(root, **options)
        assert_alike(trainer, plain, root)
        trainer.save_model(folder)
        loaded = (
            peft.PeftModel.from_pretrained(load(root), folder)
            if lora
            else NgramLM.from_pretrained(folder)
        )
        assert_close(weights(loaded), weights(plain.model))
        torch.distributed.barrier()
        if os.environ["RANK"] == "0":
            assert checkpoints(root) == [8]
            shutil.rmtree(root / "run")
        torch.distributed.barrier()
        cluster.close()
    print(f"rank {os.environ['RANK']} agrees")


if __name__ == "__main__":
    job(Path(sys.argv[1]), sys.argv[2])
