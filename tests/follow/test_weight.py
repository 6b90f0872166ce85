"""A followed weight can be used and written like any parameter."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import rowbank as rb
from tests.follow.twins import DIM, ROWS, Model, assert_close, assert_twins, batch, follow, train

IDS = batch(7)
FLAT, OFFSETS = IDS.reshape(-1), torch.tensor([0, 0, 7, 50])


@pytest.mark.parametrize(
    "term",
    [
        lambda w: w.square().sum(),
        lambda w: w.norm(2) + torch.linalg.norm(w[3]),
        lambda w: (w[IDS[:, 0]] @ w.T).logsumexp(1).sum(),
        lambda w: F.linear(w[-3:], w).tanh().sum(),
        lambda w: torch.cat([w, w * 2]).t()[2:5].sin().sum(),
        lambda w: w.index_select(0, FLAT).sin().sum() + w[FLAT, 2].sum() + w[w[:, 0] > 0].sum(),
        lambda w: sum(part.sum() * at for at, part in enumerate(w.chunk(3))),
        lambda w: (w * w.detach()).sum() + (w.data * 2).sum(),
        lambda w: F.embedding(IDS, w, padding_idx=int(IDS[0, 0])).sin().sum(),
        lambda w: F.embedding(IDS, w, max_norm=2.0, scale_grad_by_freq=True).sin().sum(),
        lambda w: F.embedding(IDS.int(), w[:, :4]).sin().sum(),
        lambda w: torch.embedding(w, IDS).sin().sum(),
        lambda w: F.embedding_bag(IDS, w, mode="max").sin().sum(),
        lambda w: F.embedding_bag(FLAT, w, OFFSETS, padding_idx=int(FLAT[1])).sin().sum(),
        lambda w: F.embedding_bag(
            FLAT, w, OFFSETS, mode="sum", per_sample_weights=FLAT / 999
        ).sum(),
        lambda w: (
            F.embedding_bag(IDS, w, mode="sum", per_sample_weights=w[: len(IDS), :3] / 9)
            .sin()
            .sum()
        ),
        lambda w: F.embedding(IDS[:0], w).sum(),
    ],
)
def test_any_term_of_the_weight_has_torchs_value_and_gradient(cluster, term):
    def program(model):
        optimizer, losses = optim.SGD(model.parameters(), 0.1), []
        for step in range(2):
            optimizer.zero_grad()
            losses.append(term(model.users.weight) / 100 + model(batch(step)))
            losses[-1].backward()
            optimizer.step()
        return losses

    assert_twins(cluster, program)


def through_an_old_view(w):
    view = w.data.view(-1)[5:].view(-1)[::3]
    w.mul_(2)
    view += 1


@pytest.mark.parametrize(
    "write",
    [
        nn.init.xavier_uniform_,
        nn.init.orthogonal_,
        lambda w: nn.init.trunc_normal_(w[2:9]),
        lambda w: w.data.normal_(0, 0.1),
        lambda w: w.data[3].zero_(),
        lambda w: w[:, 2].fill_(1),
        lambda w: w.T[1:3].clamp_(-0.1, 0.1),
        lambda w: w.__setitem__(FLAT[:5], 2.0),
        lambda w: w.data.__setitem__((slice(4, 9), 1), w[0, :5] + 1),
        lambda w: w.detach().div_(w.norm(dim=1, keepdim=True)),
        lambda w: setattr(w, "data", F.normalize(w.data)),
        lambda w: w.copy_(w.flip(0)),
        lambda w: torch.mul(w, 2, out=w.data),
        lambda w: torch._foreach_mul_([w], 0.5),
        lambda w: w.index_add_(0, FLAT, torch.ones(len(FLAT), DIM)),
        lambda w: [row.add_(at) for at, row in zip(range(3), w)],
        lambda w: w.unbind(1)[2].neg_(),
        through_an_old_view,
    ],
)
def test_every_write_reaches_the_table_and_keeps_its_state(cluster, write):
    def program(model):
        optimizer = optim.Adam(model.parameters(), 0.01, eps=1e-4)
        train(model, optimizer, range(2))
        with torch.no_grad():
            write(model.users.weight)
        train(model, optimizer, range(2, 4))

    ours = assert_twins(cluster, program)
    assert_close(cluster.table("users").read(np.arange(ROWS)), ours.users.weight.clone())


def test_an_array_of_the_weight_cannot_be_written_in_silence(cluster):
    with pytest.raises(ValueError, match="read-only"):
        follow(Model(), cluster).users.weight.detach().numpy()[0] = 1


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + 1) * self.weight.size(1) ** -0.5


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = Scaled(ROWS + 1, DIM), nn.Linear(DIM, ROWS + 1)
        self.head.weight = self.tokens.weight
        self.aside = {"deep": [self.tokens.weight]}

    def forward(self, ids):
        loss = F.cross_entropy(self.head(self.tokens(ids[:, 0])), ids[:, 1])
        return loss + self.aside["deep"][0].square().mean()


def test_a_subclass_with_a_tied_head_stays_as_it_is(cluster, caplog):
    program = lambda model: train(model, optim.AdamW(model.parameters(), 0.01, eps=1e-5))  # noqa: E731
    ours = assert_twins(cluster, program, Tied())
    weight = ours.tokens.weight
    assert type(ours.tokens) is Scaled and ours.head.weight is weight
    assert isinstance(weight, nn.Parameter) and weight.shape == (ROWS + 1, DIM) and weight.is_leaf
    assert caplog.text.count("is used whole") == 1


def test_a_table_above_the_limit_trains_but_is_not_fetched_whole(cluster):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10**9, 64))
    assert 4 * follow(model, cluster)[0].weight.numel() > 2**30
    optimizer, ids = optim.Adagrad(model.parameters(), 0.5), torch.tensor([3, 10**9 - 1])
    with torch.no_grad():
        model[0].weight[3] = 1
    before = model(ids).detach()
    model(ids).sum().backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1) == pytest.approx(128**0.5)
    optimizer.step()
    assert_close(model[0].weight[ids], before - 0.5)
    assert_close(before[0], torch.ones(64))
    for use in (torch.sum, nn.init.normal_, lambda w: w.grad + 1, pickle.dumps):
        with pytest.raises(
            rb.Error, match=r"all of table '0'.*limit is 1(\.0)? ?GiB.*cluster\.save"
        ):
            use(model[0].weight)


def test_copies_and_pickles_are_plain_models(cluster):
    model = follow(Model(), cluster)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(other.users.weight) is nn.Parameter
        assert_close(other(batch(0)), model(batch(0)))


def test_resizing_keeps_rows_and_state(cluster):
    plain = Model()
    ours = follow(copy.deepcopy(plain), cluster)
    theirs, optimizer = (optim.Adagrad(m.parameters(), 0.1, eps=1e-4) for m in (plain, ours))
    train(plain, theirs)
    train(ours, optimizer, range(2))
    cluster.table("users").resize(2 * ROWS)
    train(ours, optimizer, range(2, 4))
    assert ours.users.weight.shape == (2 * ROWS, DIM)
    assert ours.users(torch.tensor(2 * ROWS - 1)).shape == (DIM,)
    assert optimizer.state[ours.users.weight]["sum"].shape == (2 * ROWS, DIM)
    assert_close(ours.users.weight[:ROWS].clone(), plain.users.weight.detach())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: m.register_buffer("old", m.users.weight.data[:4]), "'old' is another tensor"),
        (lambda m: nn.utils.parametrizations.weight_norm(m.users), "not a plain 2-D parameter"),
    ],
)
def test_a_weight_that_cannot_follow_is_refused_and_left_alone(cluster, spoil, message):
    spoil(model := Model())
    with pytest.raises(rb.Error, match=message):
        follow(model, cluster)
    assert type(model.items.weight) is nn.Parameter and not cluster.tables()


def test_two_models_do_not_share_rows_by_accident(cluster):
    first = follow(Model(), cluster)
    second = follow(Model(), cluster)
    for model, message in [(first, "taken it for another model"), (second, "with other rows")]:
        with pytest.raises(rb.Error, match=message):
            model(batch(0))
    with pytest.raises(rb.Error, match="on the shards already"):
        follow(first, cluster)
