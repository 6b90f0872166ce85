"""A small set of tables, and a float64 twin that follows the formulas of docs/optimizers.md."""

from collections import defaultdict

import torch
from torch.nn import functional

import rowbank as rb
from rowbank_proto.v1 import shard_pb2 as pb

ROWS = 150
KEYS = ["a", "b", "c", "d"]
TABLES = {"ab": (8, "sum"), "c": (5, "mean"), "d": (12, "sum")}  # Named for their features.
WIDTH = 8 + 8 + 5 + 12


def collection(cluster, optimizer, names=TABLES, **options):
    tables = [
        rb.Table(
            name,
            TABLES[name][0],
            list(name),
            ROWS,
            pooling=TABLES[name][1],
            sharding=rb.sharding.TableWise(0) if name == "c" else rb.sharding.RowWise(),
            init=rb.init.Uniform(-0.5, 0.5),
        )
        for name in names
    ]
    return rb.EmbeddingBagCollection(cluster, tables, optimizer, **options)


def read(cluster):
    return {name: cluster.table(name).read(range(ROWS)) for name in cluster.tables()}


def steps(cluster):
    return {cluster.table(name).step for name in cluster.tables()}


def same(rows, others):
    return all(torch.equal(rows[name], others[name]) for name in rows | others)


def samples(seed, count=12):
    """Each is a dict of bags, some empty, with a vector `x` to weigh its output by."""
    generator = torch.Generator().manual_seed(seed)

    def bag():
        size = torch.randint(4, (), generator=generator)
        return (torch.rand(int(size), generator=generator) ** 2 * ROWS).long().tolist()

    return [
        {key: bag() for key in KEYS} | {"x": torch.randn(WIDTH, generator=generator)}
        for _ in range(count)
    ]


def batch(some, variable=False):
    bags, options = [[sample[key] for sample in some] for key in KEYS], {}
    if variable:
        distinct = [list(dict.fromkeys(map(tuple, own))) for own in bags]
        inverse = [[few.index(tuple(bag)) for bag in own] for own, few in zip(bags, distinct)]
        bags = distinct
        options["stride_per_key_per_rank"] = list(map(len, bags))
        options["inverse_indices"] = (KEYS, torch.tensor(inverse))
    flat = [bag for own in bags for bag in own]
    return rb.JaggedBatch(KEYS, [i for bag in flat for i in bag], list(map(len, flat)), **options)


def factors(some):
    return torch.stack([sample["x"] for sample in some]) if some else torch.empty(0, WIDTH)


def loss(module, some, variable=False):
    """Linear, so that the gradient does not depend on the rows' rounding."""
    out = module(some) if isinstance(module, Twin) else module(batch(some, variable)).values()
    return (out * factors(some)).sum()


def update(optimizer, w, g, s, t):
    """The new rows; `s` is their state."""
    o, kind = optimizer, type(optimizer).__name__

    def norm(x):
        return x.norm(dim=1, keepdim=True)

    def mean(x):
        return x.mean(1, keepdim=True)

    if kind == "SGD":
        return w - o.lr * g
    if kind == "Adagrad":
        s[0] += g**2
        return w - o.lr * g / (s[0].sqrt() + o.eps)
    if kind == "RowWiseAdagrad":
        l2 = o.weight_decay * (o.weight_decay_mode == "l2")
        s[0] += mean((g + l2 * w) ** 2)
        w = w - o.lr * ((g + l2 * w) / (s[0].sqrt() + o.eps) + (o.weight_decay - l2) * w)
        return w * (o.max_norm / norm(w)).clamp(max=1) if o.max_norm else w
    if kind == "LARS":
        rate = o.lr * o.eta * norm(w) / (norm(g) + o.weight_decay * norm(w))
        s[0] = o.momentum * s[0] + rate * (g + o.weight_decay * w)
        return w - s[0]
    if kind == "FTRL":
        s[1] += g - w * ((s[0] + g**2).sqrt() - s[0].sqrt()) / o.lr
        s[0] += g**2
        return -functional.softshrink(s[1], o.l1) / ((o.beta + s[0].sqrt()) / o.lr + o.l2)
    b1, b2 = o.betas
    s[0] = b1 * s[0] + (1 - b1) * g
    s[1] = b2 * s[1] + (1 - b2) * (mean(g**2) if "RowWise" in kind else g**2)
    u = s[0] / (1 - b1**t) / ((s[1] / (1 - b2**t)).sqrt() + o.eps) + o.weight_decay * w
    return w - o.lr * u * (norm(w) / norm(u) if "LAMB" in kind else 1)


class Twin:
    def __init__(self, cluster, optimizer):
        self.optimizer, self.t = optimizer, 0
        self.rows = {name: rows.double().requires_grad_() for name, rows in read(cluster).items()}
        self.state = {name: w.new_zeros(2, *w.shape) for name, w in self.rows.items()}
        self.touched = defaultdict(set)

    def __call__(self, some):
        parts = []
        for name, rows in self.rows.items():
            for key in name:
                ids = torch.tensor([i for sample in some for i in sample[key]], dtype=torch.int64)
                offsets = torch.tensor([0] + [len(sample[key]) for sample in some]).cumsum(0)[:-1]
                parts.append(functional.embedding_bag(ids, rows, offsets, mode=TABLES[name][1]))
                self.touched[name].update(ids.tolist())
        out = torch.cat(parts, 1)
        if bound := self.optimizer.max_gradient:
            out.register_hook(lambda gradient: gradient.clamp(-bound, bound))
        return out

    @torch.no_grad()
    def step(self):
        self.t += 1
        for name, rows in self.rows.items():
            ids = sorted(self.touched.pop(name))
            state = self.state[name][:, ids]
            rows[ids] = update(self.optimizer, rows[ids], rows.grad[ids], state, self.t)
            self.state[name][:, ids], rows.grad = state, None

    def train(self, *batches):
        """One step on them all."""
        for some in batches:
            loss(self, some).backward()
        self.step()

    def check(self, cluster):
        expected = {name: rows.detach().float() for name, rows in self.rows.items()}
        torch.testing.assert_close(read(cluster), expected, atol=1e-5, rtol=0)
        assert steps(cluster) == {self.t}


def pair(cluster, optimizer=None, **options):
    """A collection and its twin."""
    optimizer = optimizer or rb.optim.Adagrad(lr=0.1, eps=1e-3)
    return collection(cluster, optimizer, **options), Twin(cluster, optimizer)


def is_staged(cluster):
    """Whether a shard holds a step of this job's. Claiming again changes nothing."""
    cluster._job.drain()
    replies = cluster._connection.broadcast("Claim", pb.ClaimRequest, job=cluster._job.team.job)
    return any(session.ready for reply in replies for session in reply.sessions)
