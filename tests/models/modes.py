"""A model and its plain twin, trained alike whoever steps the tables."""

import copy

import pytest
import torch
from torch import nn

import rowbank as rb
from tests.models.plain import close

IDS = torch.tensor([[0, 5, 5], [2, 7, 1]])
MODES = {
    "followed": {},
    "in backward": {"optimizer": rb.optim.SGD(0.5)},
    "stepped": {"optimizer": rb.optim.SGD(0.5), "fused": False},
}
every_mode = pytest.mark.parametrize("mode", MODES)


def local(kind=nn.Embedding, **settings):
    return nn.Sequential(kind(12, 3, **settings), nn.Linear(3, 1))


def rows(model):
    return model[0].weight.detach().clone()


class Twins:
    def __init__(self, cluster, mode="followed", model=None, **options):
        self.mode, model = mode, model or local()
        self.plain = copy.deepcopy(model)
        self.model = rb.offload(model, cluster, **MODES[mode], **options)

    def __iter__(self):
        return iter((self.plain, self.model))

    def step(self):
        for each in self:
            torch.optim.SGD(each.parameters(), 0.5).step()
        if self.mode == "stepped":
            rb.optim.SparseOptimizer(self.model).step()
        for each in self:
            each.zero_grad()
        self.check()

    def train(self, loss=lambda model: model(IDS).square().mean()):
        for each in self:
            loss(each).backward()
        self.step()

    def check(self):
        for ours, theirs in zip(self.model.parameters(), self.plain.parameters(), strict=True):
            close(ours.detach().clone(), theirs.detach())
