"""Training under Lightning. As a script, it lets Lightning start a second rank."""

import functools
import sys
from pathlib import Path

import lightning
import torch

import rowbank as rb
from rowbank.lightning import SaveTables
from tests.public import clicks
from tests.public.twins import built, values


def module(pl=lightning.pytorch):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.norms = clicks.Clicks(), []

        def training_step(self, batch):
            return self.net(*batch)

        def validation_step(self, batch):
            self.log("loss", self.net(*batch))

        def on_before_optimizer_step(self, optimizer):
            self.norms.append(float(self.net.head.weight.grad.norm()))

        def configure_optimizers(self):
            optimizer, schedule = clicks.optimizer_and_schedule(self)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return Module()


def trainer(epochs, callbacks=(), pl=lightning.pytorch, ranks=1):
    return pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=epochs,
        accumulate_grad_batches=clicks.ACCUMULATE,
        gradient_clip_val=clicks.MAX_NORM,
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


class StopAndResume:
    """Trains for one epoch, resumes in another namespace for two more, and checks the result."""

    def __init__(self, fresh, folder, apart, pl=lightning.pytorch, ranks=1):
        self.folder, self.apart, self.pl, self.ranks = folder, apart, pl, ranks
        self.build = functools.partial(module, pl)
        self.first, self.second = fresh(f"first-{apart}"), fresh(f"second-{apart}")
        options = clicks.OPEN_IDS if apart else {}
        self.stopped = built(self.build, self.first, **options)
        self.resumed = built(self.build, self.second, seed=1, **options)

    def fit(self, model, epochs, cluster=None, callbacks=(), **options):
        if self.apart and cluster:
            callbacks = [*callbacks, SaveTables(cluster, self.folder / "tables")]
        fitting = trainer(epochs, callbacks, self.pl, self.ranks)
        fitting.fit(model, clicks.loader(self.ranks), **options)

    def check(self):
        saving = self.pl.callbacks.ModelCheckpoint(self.folder, "stopped")
        self.fit(self.stopped, 1, self.first, [saving])
        self.fit(self.resumed, 3, self.second, ckpt_path=self.folder / "stopped.ckpt")
        plain = built(self.build)
        start = values(plain)
        self.fit(plain, 3)
        assert min(plain.norms) > 2 * clicks.MAX_NORM  # Every step was clipped.
        assert len(self.resumed.norms) == 2 * clicks.STEPS
        clicks.assert_same_model(self.resumed, plain, start, self.second)

        saved = torch.load(self.folder / "stopped.ckpt", weights_only=True)
        tensors = 2 if self.apart else 4
        assert len(saved["state_dict"]) == len(saved["optimizer_states"][0]["state"]) == tensors


def main(folder, namespace):
    def fresh(name):
        return rb.connect(namespace=f"{namespace}-{name}", timeout=60)

    # All the models are offloaded before there is a second process, or a process group.
    runs = [StopAndResume(fresh, Path(folder, str(a)), a, ranks=2) for a in (False, True)]
    assert not torch.distributed.is_initialized()
    for run in runs:
        run.check()
    print(f"rank {torch.distributed.get_rank()} agrees", flush=True)
    torch.distributed.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
