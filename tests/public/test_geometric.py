"""Models from PyTorch Geometric, as that library ships them."""

import pytest
import torch
from torch_geometric import nn as geometric

from tests.public.twins import (
    adagrad,
    adam,
    assert_close,
    assert_trains_alike,
    assert_trains_alike_under_a_rule,
    assert_trains_under_adamw,
    every_rule_mode,
    rmsprop,
    sgd,
    sparse_adam,
    values,
)

pytestmark = pytest.mark.models

NODES, RELATIONS, WIDTH = 400, 7, 16
HALF = NODES // 2
_generator = torch.Generator().manual_seed(0)
# Every user and every item has an edge. Both are numbered from zero.
LIKES = torch.stack([torch.randperm(4 * HALF, generator=_generator) % HALF for _ in range(2)])
_joined = LIKES + torch.tensor([[0], [HALF]])
EDGES = torch.cat([_joined, _joined.flip(0)], dim=1)


def lightgcn():
    return geometric.LightGCN(NODES, WIDTH, num_layers=2)


def ranking(model):
    positive = EDGES[:, torch.randint(EDGES.shape[1], (64,))]
    negative = torch.stack([positive[0], torch.randint(NODES, (64,))])
    pairs = torch.cat([positive, negative], dim=1)
    return model.recommendation_loss(*model(EDGES, pairs).chunk(2), pairs.unique(), lambda_reg=0.1)


def transe():
    return geometric.TransE(NODES, RELATIONS, WIDTH, p_norm=2.0)


def complex_():
    return geometric.ComplEx(NODES, RELATIONS, WIDTH)


def distmult():
    return geometric.DistMult(NODES, RELATIONS, WIDTH, sparse=True)


def rotate():
    return geometric.RotatE(NODES, RELATIONS, WIDTH)


def triples(model):
    return model.loss(*(torch.randint(count, (64,)) for count in (NODES, RELATIONS, NODES)))


def metapath2vec():
    forth, back = ("user", "likes", "item"), ("item", "liked_by", "user")
    edges = {forth: LIKES, back: LIKES.flip(0)}
    return geometric.MetaPath2Vec(edges, WIDTH, [forth, back], 4, 3, sparse=True)


def walks(model):
    return model.loss(*next(iter(model.loader(batch_size=32, shuffle=True))))


CASES = [
    (lightgcn, ranking, adam),
    (transe, triples, sgd),
    (complex_, triples, adagrad),
    (distmult, triples, sparse_adam),
    (rotate, triples, adagrad),
    (metapath2vec, walks, sparse_adam),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_a_model_trains_like_its_twin(fresh, case):
    assert_trains_alike(fresh(), *case)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_a_model_trains_under_adamw(fresh, case):
    assert_trains_under_adamw(fresh(), *case[:2])


@every_rule_mode
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_a_model_trains_under_a_rule(fresh, case, fused):
    assert_trains_alike_under_a_rule(fresh(), *case[:2], fused)


def test_lightgcn_recommends_and_starts_again(fresh):
    model, plain = assert_trains_alike(fresh(), lightgcn, ranking, rmsprop)
    users = torch.arange(5)
    assert torch.equal(*(twin.recommend(EDGES, src_index=users, k=3) for twin in (model, plain)))
    for twin in (model, plain):
        torch.manual_seed(1)
        twin.reset_parameters()
    assert_close(values(model), values(plain))
