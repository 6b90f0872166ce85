"""A small click model, and the settings with which the trainers' tests train it."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.public.twins import assert_close, assert_spilled, values

ROWS, WIDTH, ACCUMULATE, MAX_NORM = 400, 16, 2, 0.05
OPEN_IDS = {"overrides": {"*": {"num_embeddings": None}}}
STEPS = 4  # In an epoch.


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.history = nn.Embedding(ROWS, WIDTH), nn.EmbeddingBag(ROWS, WIDTH)
        self.head = nn.Linear(3 * WIDTH, 1)

    def forward(self, users, history, clicked):
        user, past = self.users(users), self.history(history)
        logits = self.head(torch.cat([user, past, user * past], dim=1))
        return F.binary_cross_entropy_with_logits(logits[:, 0], clicked)


def loader(ranks=1):
    generator, count = torch.Generator().manual_seed(0), 16 * ACCUMULATE * STEPS * ranks
    shapes = [(ROWS, (count,)), (ROWS, (count, 5)), (2, (count,))]
    users, history, clicked = (torch.randint(*shape, generator=generator) for shape in shapes)
    data = torch.utils.data.TensorDataset(users, history, clicked.float())
    return torch.utils.data.DataLoader(data, batch_size=16)


def optimizer_and_schedule(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, eps=1e-3, weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7)


def assert_same_model(model, plain, start, cluster):
    """Rows are read from the shards by id, since a table with open ids has no whole weight."""
    for name, module in model.named_modules():
        twin = plain.get_submodule(name)
        if isinstance(module, nn.Linear):
            assert_close(values(module), values(twin))
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            rows = cluster.table(name).read(range(ROWS))
            assert_close(rows, twin.weight.detach())
            assert (rows - start[f"{name}.weight"]).abs().max() > 0.01
    assert_spilled(cluster)
