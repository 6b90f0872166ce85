"""Rows that a step did not use move as in torch, wherever they are shown or copied."""

import copy

import pytest
import torch
from torch import nn, optim

import rowbank as rb
from tests.follow.twins import assert_close
from tests.servers import traffic

ROWS, DIM = 300, 12
EVERY = torch.arange(ROWS)
OPTIMIZERS = {
    "adamw": lambda p: optim.AdamW(p, 0.03, weight_decay=0.5),
    "momentum": lambda p: optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.1),
    "adam with l2": lambda p: optim.Adam(p, 0.03, eps=1e-3, weight_decay=0.1),
}
every_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS)


class Pair:
    """A followed table that has no rows yet, and a plain one with its initial values."""

    def __init__(self, cluster, kind="adamw", **settings):
        self.cluster, self.steps = cluster, 0
        self.ours = nn.Embedding(ROWS, DIM, device="meta")
        rb.offload(self.ours, cluster, overrides={"*": {"name": "t", **settings}})
        self.table = cluster.table("t")
        self.initial = self.table.read(EVERY)
        self.plain = nn.Embedding.from_pretrained(self.initial.clone(), freeze=False)
        self.use(OPTIMIZERS[kind])

    def use(self, make):
        self.optimizers = [make(each.parameters()) for each in (self.ours, self.plain)]

    def train(self, count, ids=None):
        """By default no step uses the second half of the ids."""
        for _ in range(count):
            generator, self.steps = torch.Generator().manual_seed(self.steps), self.steps + 1
            used = torch.randint(ROWS // 2, (9,), generator=generator) if ids is None else ids
            gradient = torch.randn(len(used), DIM, generator=generator)
            for each, optimizer in zip((self.ours, self.plain), self.optimizers):
                each(used).backward(gradient)
                optimizer.step(), optimizer.zero_grad()

    @property
    def expected(self):
        return self.plain.weight.detach()

    def check(self, cluster=None):
        rows = (cluster or self.cluster).table("t").read(range(len(self.expected)))
        assert_close(rows, self.expected)
        return rows


@every_optimizer
@pytest.mark.parametrize("sharding", [rb.sharding.RowWise(), rb.sharding.ColumnWise(2)], ids=repr)
def test_everything_that_shows_a_row(kind, sharding, connect, cramped, elsewhere, tmp_path):
    pair = Pair(cluster := connect(cramped[:2]), kind, sharding=sharding)
    pair.train(30)
    rows = pair.check()
    assert (rows - pair.initial)[ROWS // 2 :].abs().max() > 0.1
    assert cluster.stats()["tables"]["t"]["cold_rows"]
    ids, scanned = map(torch.cat, zip(*pair.table.scan()))
    assert scanned.equal(rows[ids]) and len(ids) == len(pair.table)
    assert pair.ours.state_dict()["weight"].clone().equal(rows)
    assert rb.localize(pair.ours)(EVERY).equal(rows)
    bag = nn.functional.embedding_bag(EVERY.view(3, -1), pair.ours.weight, mode="sum")
    torch.testing.assert_close(bag, rows.view(3, -1, DIM).sum(1))
    best, scores = pair.table.topk(queries := torch.randn(3, DIM), 20)
    assert_close((scores, best), tuple((queries @ rows.T).topk(20)))
    ours, theirs = (own.state_dict()["state"][0] for own in pair.optimizers)
    assert_close({name: ours[name].clone() for name in theirs}, theirs)

    cluster.export(tmp_path / "export"), cluster.save(tmp_path / "saved")
    for copy_to in [
        lambda other: other.load(tmp_path / "export"),
        lambda other: other.load(tmp_path / "saved"),
        lambda other: other.load(tmp_path / "saved", weights_only=True),
        cluster.mirror,
    ]:
        copy_to(other := elsewhere(cramped[2:]))
        assert pair.check(other).equal(rows)
    pair.train(3)  # No reading has changed what comes next.
    pair.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_open_ids_and_narrow_rows_show_one_value(dtype, cluster, elsewhere, roomy, tmp_path):
    pair = Pair(cluster, num_embeddings=None, dtype=dtype)
    pair.train(40)
    ids = torch.cat([EVERY, torch.tensor([-7, 2**62])])
    rows = pair.table.read(ids)
    torch.testing.assert_close(
        rows[:ROWS], pair.expected, rtol=0, atol=1e-5 + 8 * torch.finfo(dtype).eps
    )
    assert rb.localize(pair.ours)(ids).equal(rows)
    stored, scanned = map(torch.cat, zip(*pair.table.scan()))
    assert scanned.equal(rows[stored]) and len(stored) <= ROWS // 2
    cluster.export(tmp_path)
    (served := elsewhere(roomy[2:])).load(tmp_path)
    assert served.table("t").read(ids).equal(rows)


@every_optimizer
def test_writes_to_rows_and_to_state(kind, cluster):
    pair = Pair(cluster, kind)
    pair.train(10)
    for each, optimizer in zip((pair.ours, pair.plain), pair.optimizers):
        each.weight.data[100:200] = 0.5
        for name, value in optimizer.state[each.weight].items():
            if name != "step":
                value[50:250].mul_(0.25)
            elif kind != "momentum":
                value.fill_(1000)
    pair.train(10)
    pair.table.write([3, 290], torch.ones(2, DIM))
    pair.expected[[3, 290]] = 1
    for name, value in pair.optimizers[1].state[pair.plain.weight].items():
        if name != "step":
            value[[3, 290]] = 0
    pair.train(10)
    pair.check()
    assert pair.table.step == 30


@pytest.mark.parametrize("how", ["deleted", "expired", "not admitted"])
def test_an_id_without_a_row_reads_as_one_that_was_never_used(how, cluster):
    policy = {"expired": {"expire_after_steps": 5}, "not admitted": {"admit_after": 2}}
    pair, other = Pair(cluster, **policy.get(how, {})), torch.tensor([2])
    pair.ours(torch.tensor([1, 2])).sum().backward()
    pair.plain(other).sum().mul(how != "not admitted").backward()
    for optimizer in pair.optimizers:
        optimizer.step(), optimizer.zero_grad()
    pair.train(8, other)
    if how == "deleted":
        pair.table.delete([1])
    assert not pair.table.contains([1]).item()
    pair.check()
    pair.train(4, torch.tensor([1, 2]))
    pair.check()


@every_optimizer
def test_new_rows_start_when_the_table_grows(kind, cluster, elsewhere, roomy, tmp_path):
    pair, larger = Pair(cluster, kind), Pair(elsewhere(roomy[:1]), num_embeddings=400)
    pair.train(10)
    pair.table.resize(400)
    weight = pair.plain.weight
    grown = nn.Parameter(torch.cat([weight.detach(), larger.table.read(range(ROWS, 400))]))
    state = pair.optimizers[1].state.pop(weight)
    pad = lambda own: nn.functional.pad(own, (0, 0, 0, 100)) if own.dim() else own  # noqa: E731
    pair.optimizers[1].state[grown] = {name: pad(own) for name, own in state.items()}
    pair.optimizers[1].param_groups[0]["params"], pair.plain.weight = [grown], grown
    pair.train(10), pair.train(2, torch.tensor([350]))
    rows = pair.check()
    pair.table.reset_optimizer()
    cluster.save(tmp_path)
    (other := elsewhere(roomy[2:])).load(tmp_path)
    assert pair.check(other).equal(rows)


def test_steps_without_a_gradient(cluster):
    pair = Pair(cluster)
    pair.train(3)
    for each, optimizer in zip((pair.ours, pair.plain), pair.optimizers):
        optimizer.step()  # With none, torch skips the table.
        each(EVERY[:0]).sum().backward()
        for _ in range(3):  # With one of zero, every row moves.
            optimizer.step(), optimizer.zero_grad(set_to_none=False)
    pair.check()
    assert pair.table.step == 6


@pytest.mark.parametrize("setting", ["momentum", "weight_decay"])
@pytest.mark.parametrize("kind", [optim.SGD, optim.RMSprop])
def test_a_schedule_through_zero(kind, setting, cluster):
    pair, usual = Pair(cluster), {"dampening": 0.3} if kind is optim.SGD else {"eps": 0.1}
    pair.use(lambda parameters: kind(parameters, 0.01, momentum=0.9, **usual))
    for value in [0.5, 0, 0, 0.9, 0.1, 0, 0.8]:
        for optimizer in pair.optimizers:
            optimizer.param_groups[0][setting] = value
        pair.train(2)
    pair.check()


def test_increments_and_mirrors_cost_what_was_trained(cluster, elsewhere, roomy, tmp_path):
    model = rb.offload(nn.Embedding(20_000, 16), cluster)
    optimizer, mirror = optim.AdamW(model.parameters(), 0.01), elsewhere(roomy[2:])
    replica = elsewhere(roomy[:1])
    schedule, every = optim.lr_scheduler.ExponentialLR(optimizer, 0.99), torch.arange(20_000)
    for round_ in range(3):
        for step in range(5):
            model(every[step::1000] + round_).sum().backward()
            optimizer.step(), optimizer.zero_grad(), schedule.step()
        folder, base = tmp_path / str(round_), tmp_path / str(round_ - 1) if round_ else None
        sent = traffic(cluster, lambda: (cluster.save(folder, base), cluster.mirror(mirror)))  # noqa: B023
        assert (sent < model.weight.nbytes / 10) == (round_ > 0)
        replica.load(folder)
        cluster.export(folder / "export", base=base and base / "export")
        (served := elsewhere(roomy[:1])).load(folder / "export")
        for other in (mirror, replica, served):
            assert other.table("embedding").read(every).equal(model(every))
    assert mirror.table("embedding").config.frozen


def test_a_prefetched_lookup_sees_the_step_before_it(cluster):
    pair = Pair(cluster)
    for ids in rb.prefetch([EVERY[at::40] for at in range(12)], pair.ours):
        assert_close(pair.ours(ids).detach(), pair.expected[ids])
        pair.train(1)
    pair.check()


@pytest.mark.parametrize(
    "settings", [{"num_embeddings": None}, {"num_embeddings": 10**8}, {"admit_after": 2}], ids=str
)
@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.Adam(p, weight_decay=0.1),
        lambda p: optim.Adagrad(p, weight_decay=0.1),
        lambda p: optim.AdamW(p, betas=(0.95, 0.9)),
    ],
)
def test_what_needs_every_row_of_a_large_table_is_refused(make, settings, cluster):
    pair = Pair(cluster, **settings)
    pair.use(make)
    with pytest.raises(rb.InvalidInput, match=r"table 't'.*AdamW.*SparseAdam"):
        pair.train(1)
    assert pair.table.step == 0 and pair.check().equal(pair.initial)


@pytest.mark.parametrize("kind", [optim.SparseAdam, rb.optim.Adam])
def test_sparse_adam_and_rowbanks_rules_leave_idle_rows_alone(kind, cluster):
    model, is_rule = nn.Embedding(ROWS, DIM, sparse=True), kind is rb.optim.Adam
    rb.offload(model, cluster, kind(0.1, weight_decay=0.1) if is_rule else None)
    optimizer, seen = optim.SparseAdam(model.parameters()), []
    for step in range(3):
        model(torch.tensor([step])).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        seen.append(model.weight.detach().clone())
    assert (seen[2] != seen[0]).any(1).nonzero().flatten().tolist() == [1, 2]


def test_adagrads_sums_start_from_its_constructors_value_and_take_any_other(cluster):
    pair = Pair(cluster)
    pair.use(
        lambda parameters: optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.5, eps=0.01)
    )
    for change in (
        lambda sums: sums[:50].fill_(2),
        torch.Tensor.zero_,
        lambda sums: sums[::2].add_(0.1),
    ):
        for each, optimizer in zip((pair.ours, pair.plain), pair.optimizers):
            change(optimizer.state[each.weight]["sum"])
        pair.train(5)
        pair.check()
        assert_close(*(copy.deepcopy(own.state_dict()["state"]) for own in pair.optimizers))
