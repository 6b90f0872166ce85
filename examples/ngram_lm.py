"""Fine-tune a language model with a hashed n-gram table of 1.2 GiB, stop, resume and export it.

python examples/ngram_lm.py FOLDER          # Uses $ROWBANK_SHARDS, or else two shards of its own.
python examples/ngram_lm.py FOLDER --lora   # The same with adapters, which needs peft.

It needs transformers and accelerate, and about 12 GiB in a new FOLDER. The table is never in this
process.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import nn

import rowbank as rb
import rowbank.transformers as rbt

WORDS, WIDTH, LENGTH, STEPS = 64, 64, 16, 60
LOADING: dict[str, Any] = {"include": "ngrams", "use_kernels": False}  # The latter are downloads.


class NgramLM(hf.LlamaForCausalLM):
    """A Llama that adds the rows of each token's hashed bigram and trigram to its input."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.ngrams = nn.Embedding(config.ngram_rows, config.hidden_size)
        self.post_init()

    def forward(self, input_ids: torch.Tensor, labels: Any = None, **options: Any) -> Any:
        before = nn.functional.pad(input_ids, (2, 0))
        bigrams = input_ids * 1_000_003 + before[:, 1:-1]
        trigrams = bigrams * 998_244_353 + before[:, :-2]
        rows = self.ngrams(torch.stack([bigrams, trigrams]) % self.config.ngram_rows)
        options["inputs_embeds"] = self.model.embed_tokens(input_ids) + rows.sum(0)
        return super().forward(labels=labels, **options)


def make_base(folder: Path, cluster: rb.Cluster, rows: int) -> None:
    """Write a model's folder, as a stand-in for one that was downloaded."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, use_cache=False, **sizes)
    config.ngram_rows = rows
    hf.set_seed(0)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    # The folder has no table yet, so the shards draw one.
    model = rbt.from_pretrained(NgramLM, folder, cluster, if_exists="reset", **LOADING)
    rbt.save_pretrained(model, folder)
    for name in cluster.tables():
        cluster.drop_table(name)


def sentences() -> list[dict[str, torch.Tensor]]:
    """Each word follows from the two before it, which is just what the table can learn."""
    seeded = torch.Generator().manual_seed(0)
    following = torch.randint(16, (16, 16), generator=seeded)
    words = torch.randint(16, (512, LENGTH), generator=seeded)
    for at in range(2, LENGTH):
        words[:, at] = following[words[:, at - 2], words[:, at - 1]]
    return [{"input_ids": row, "labels": row} for row in words]


def lora() -> Any:
    import peft

    trained = ["ngrams", "lm_head"]  # The adapter has its own copy of each.
    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], modules_to_save=trained)


def arguments(folder: Path, steps: int) -> hf.TrainingArguments:
    """The optimizer is Trainer's own choice, AdamW."""
    return hf.TrainingArguments(
        str(folder),
        max_steps=steps,
        save_steps=steps // 2,
        save_total_limit=1,
        logging_steps=max(steps // 6, 1),
        per_device_train_batch_size=16,
        learning_rate=0.01,
        weight_decay=0.1,
        adam_epsilon=1e-3,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        disable_tqdm=True,
    )


class StopAtCheckpoint(hf.TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        control.should_training_stop = True


def fine_tune(folder: Path, cluster: rb.Cluster, steps: int, with_lora: bool) -> Any:
    """One run of the job, from the last checkpoint if there is one, up to the next."""
    hf.set_seed(0)
    model = rbt.from_pretrained(NgramLM, folder / "base", cluster, **LOADING)
    if with_lora:
        model = rbt.get_peft_model(model, lora(), cluster)
    trainer = hf.Trainer(
        model,
        arguments(folder / "run", steps),
        train_dataset=sentences(),
        callbacks=[rbt.CheckpointTables(cluster), StopAtCheckpoint()],
    )
    trainer.train(resume_from_checkpoint=True)
    print(f"stopped at step {trainer.state.global_step}")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a model with a large n-gram table.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    shared = "ROWBANK_SHARDS" in os.environ
    with rb.connect(namespace="ngram-example") if shared else rb.local_cluster(2) as cluster:
        make_base(args.folder / "base", cluster, args.rows)
        fine_tune(args.folder, cluster, args.steps, args.lora)  # It stops half way.
        model = fine_tune(args.folder, cluster, args.steps, args.lora)
        rbt.save_pretrained(model.merge_and_unload() if args.lora else model, args.folder / "tuned")
    print(f"NgramLM.from_pretrained loads {args.folder / 'tuned'} without rowbank")


if __name__ == "__main__":
    main()
