"""Training under Accelerate. As a script, it is one rank of a job."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator

import rowbank as rb
from tests.public import clicks
from tests.public.twins import assert_close, built, values


class Loop:
    def __init__(self, model):
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=clicks.ACCUMULATE)
        loader = clicks.loader(self.accelerator.num_processes)
        self.model, self.optimizer, self.schedule, self.loader = self.accelerator.prepare(
            model, *clicks.optimizer_and_schedule(model), loader
        )

    def train(self, epochs):
        """Returns the norm of each step's gradient."""
        accelerator, model, norms = self.accelerator, self.model, []
        for batch in (batch for _ in range(epochs) for batch in self.loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(*batch))
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), clicks.MAX_NORM)
                    norms.append(float(norm))
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
        return norms

    # These two are the recipe in docs/training.md.
    def save(self, cluster, folder):
        extra = {
            "model": rb.dense_state_dict(self.model),
            "optimizer": rb.dense_state_dict(self.optimizer),
            "schedule": self.schedule.state_dict(),
        }
        cluster.save(folder, extra=extra)

    def load(self, cluster, folder):
        extra = cluster.load(folder)
        rb.load_dense_state_dict(self.model, extra["model"])
        rb.load_dense_state_dict(self.optimizer, extra["optimizer"])
        self.schedule.load_state_dict(extra["schedule"])


def stop_and_resume(fresh, folder, apart):
    """Trains for one epoch, resumes in another namespace for two more, and checks the result."""
    first, second = fresh(f"first-{apart}"), fresh(f"second-{apart}")
    options = clicks.OPEN_IDS if apart else {}
    stopped = Loop(built(clicks.Clicks, first, **options))
    norms = stopped.train(1)
    model = built(clicks.Clicks, second, seed=1, **options)
    resumed = Loop(model)
    if apart:
        stopped.save(first, folder)
        resumed.load(second, folder)
    else:
        stopped.accelerator.save_state(folder)
        stopped.accelerator.wait_for_everyone()
        resumed.accelerator.load_state(folder)
    norms += resumed.train(2)

    plain = built(clicks.Clicks)
    start = values(plain)
    assert_close(norms, Loop(plain).train(3))
    assert min(norms) > 2 * clicks.MAX_NORM  # Every step was clipped.
    clicks.assert_same_model(model, plain, start, second)


def main(folder, namespace):
    def fresh(name):
        return rb.connect(namespace=f"{namespace}-{name}", timeout=60)

    for apart in (False, True):
        stop_and_resume(fresh, Path(folder, str(apart)), apart)
    print(f"rank {torch.distributed.get_rank()} agrees", flush=True)
    torch.distributed.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
