"""A seeded training program that runs under any release, because it uses only the public API.

Each line of standard input names a method of `Job` and its arguments, and is answered by a line of
standard output. A step's batch depends only on its number and its gradient on the rows it reads,
so a run that loses or misreads anything ends with other numbers.
"""

import itertools
import json
import sys
from functools import partial

import numpy as np
import torch

import rowbank as rb

IDS, BAGS, WIDTH = 120, 6, 10
ROW_TYPES = [torch.float32, torch.float16, torch.bfloat16]
OPTIMIZERS = [
    rb.optim.SGD(lr=0.05, max_gradient=1.5),
    rb.optim.Adagrad(lr=0.1),
    rb.optim.RowWiseAdagrad(lr=0.1, weight_decay=0.01, max_norm=0.7),
    rb.optim.Adam(lr=0.05, weight_decay=0.01),
    rb.optim.PartialRowWiseAdam(lr=0.05, betas=(0.8, 0.99)),
    rb.optim.LAMB(lr=0.05),
    rb.optim.PartialRowWiseLAMB(lr=0.05, eps=1e-4),
    rb.optim.LARS(lr=0.5, eta=0.1, weight_decay=0.01),
    rb.optim.FTRL(lr=0.1, beta=0.5, l1=0.01, l2=0.01),
]
POLICIES = [{}, {"admit_after": 2}, {"admit_after": 2, "expire_after_steps": 3}]
FOLLOWED = {
    "momentum": partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    "dampened": partial(torch.optim.SGD, lr=0.05, momentum=0.9, dampening=0.2),
    "adagrad": partial(torch.optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.5),
    "adamw": partial(torch.optim.AdamW, lr=0.05),
    "amsgrad": partial(torch.optim.Adam, lr=0.05, amsgrad=True, weight_decay=0.01),
    "sparse": partial(torch.optim.SparseAdam, lr=0.05, eps=1e-2),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.01),
    "rmsprop-momentum": partial(torch.optim.RMSprop, lr=0.01, momentum=0.5),
    "rmsprop-centered": partial(torch.optim.RMSprop, lr=0.01, centered=True),
}


def tables(fused):
    """A table for each optimizer and row type.

    A pair that is cut by rows in one module is cut by columns in the other. Each optimizer and each
    row type meets every policy.
    """
    for (i, optimizer), (j, dtype) in itertools.product(*map(enumerate, (OPTIMIZERS, ROW_TYPES))):
        sliced = (i + j + fused) % 2
        yield rb.Table(
            f"{'fused' if fused else 'stepped'}-{type(optimizer).__name__}-{j}",
            WIDTH,
            num_embeddings=IDS if i % 2 else None,
            pooling="mean" if j == 1 else "sum",
            dtype=dtype,
            optimizer=optimizer,
            sharding=rb.sharding.ColumnWise(2) if sliced else rb.sharding.RowWise(),
            init=rb.init.Normal(std=0.2) if fused else rb.init.Uniform(-0.3, 0.3),
            seed=i,
            **POLICIES[(i + j + fused) % 3],
        )


def draw_ids(table, count, random):
    """Open ids spread over all 64 bits, and half of them are negative."""
    ids = random.integers(0, IDS, count)
    return ids if table.num_embeddings else (ids - IDS // 2) * (2**56 + 1)


class Job:
    """Even steps are fused. Odd ones are clipped, which stages them ahead of their commit."""

    def connect(self, addresses, namespace):
        self.cluster = rb.connect(addresses, namespace=namespace, timeout=240)

    def open(self):
        self.tables = [list(tables(fused=True)), list(tables(fused=False))]
        self.modules = [
            rb.EmbeddingBagCollection(self.cluster, self.tables[0]),
            rb.EmbeddingBagCollection(self.cluster, self.tables[1], fused=False),
        ]
        self.optimizer = rb.optim.SparseOptimizer(self.modules[1])
        if "by-hand" not in self.cluster.tables():
            rb.Embedding(self.cluster, "by-hand", WIDTH, sharding=rb.sharding.RowWise())

    def train(self, start, stop):
        for step in range(start, stop):
            if step % 2:
                self.stage(step)
                self.commit()
            else:
                self._backward(step)
                self._edit(step)

    def stage(self, step):
        self._backward(step)
        rb.optim.clip_grad_norm_(self.modules[1], 50.0)

    def commit(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _backward(self, step):
        random, tables = np.random.default_rng(step), self.tables[step % 2]
        # Long bags travel as partial sums, and short ones as rows.
        lengths = random.integers(0, 9 if step % 3 else 2, (len(tables), BAGS))
        ids = np.concatenate([draw_ids(t, n.sum(), random) for t, n in zip(tables, lengths)])
        weights = torch.from_numpy(random.uniform(0.5, 1.5, len(ids))).float()
        keys = [table.name for table in tables]
        out = self.modules[step % 2](rb.JaggedBatch(keys, ids, lengths.flatten(), weights)).values()
        (out - torch.from_numpy(random.normal(size=out.shape)).float()).square().sum().backward()

    def _edit(self, step):
        """Make the changes that a module does not: write, delete, and change an optimizer."""
        table = self.cluster.table("by-hand")
        ids = np.random.default_rng([step, 1]).choice(IDS, 45, replace=False)
        table.apply_gradients(ids[:15], table.read(ids[:15]) + 1)
        table.write(ids[15:30], table.read(ids[15:30]) / 2)
        table.delete(ids[30:])
        if step == 4:
            table.reset_optimizer(rb.optim.Adam(lr=0.05))

    def save(self, path, base=None):
        self.cluster.save(path, base=base, extra={"dense": torch.arange(3.0), "epoch": [1, None]})

    def load(self, path):
        extra = self.cluster.load(path)
        assert extra.keys() == {"dense", "epoch"} and extra["epoch"] == [1, None], extra
        assert torch.equal(extra["dense"], torch.arange(3.0)), extra

    def export(self, path, dtype, base=None):
        self.cluster.export(path, dtype=dtype, base=base)

    def load_export(self, path):
        self.cluster.load(path)

    def follow(self):
        """Offload a table for each rule that only a followed optimizer has."""
        torch.manual_seed(0)
        self.model = torch.nn.ModuleDict(
            {name: torch.nn.Embedding(IDS, WIDTH, sparse=name == "sparse") for name in FOLLOWED}
        )
        rb.offload(self.model, self.cluster, optimizer="follow")
        self.followed = [make(self.model[name].parameters()) for name, make in FOLLOWED.items()]

    def train_followed(self, steps):
        for _ in range(steps):
            ids = torch.randint(IDS, (IDS // 2,))
            sum(table(ids).square().sum() for table in self.model.values()).backward()
            for optimizer in self.followed:
                optimizer.step()
                optimizer.zero_grad()

    def fill(self, name, rows):
        rb.Embedding(self.cluster, name, WIDTH)
        self.cluster.table(name).write(torch.arange(rows), torch.randn(rows, WIDTH))

    def mirror(self, namespace):
        with rb.connect(self.cluster.addresses, namespace=namespace, timeout=240) as target:
            self.cluster.mirror(target, with_state=True)

    def reshard(self, addresses):
        self.cluster.reshard(addresses)

    def stats(self):
        return self.cluster.stats()

    def close(self):
        self.cluster.close()


def main():
    job = Job()
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(job, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
