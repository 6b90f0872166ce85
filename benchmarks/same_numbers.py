"""Matrix factorisation on MovieLens under torch's optimizers, with local and with offloaded tables.

python -m benchmarks.same_numbers ml-latest-small

MovieLens is by GroupLens Research, University of Minnesota (Harper and Konstan, 2015).
"""

import copy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn, optim

import rowbank as rb
from benchmarks.harness import Report
from rowbank.demo.movielens import read_movielens
from rowbank.demo.training import auc

WIDTH, BATCH, EPOCHS = 32, 256, 2
OPTIMIZERS: dict[str, Callable[[Any], optim.Optimizer]] = {
    "Adam": lambda own: optim.Adam(own, 1e-3),
    "AdamW": lambda own: optim.AdamW(own, 1e-3, weight_decay=0.1),
    "Adam with L2 decay": lambda own: optim.Adam(own, 1e-3, weight_decay=1e-5),
    "SGD with momentum": lambda own: optim.SGD(own, 0.5, momentum=0.9),
}


class Factors(nn.Module):
    """The first column of each row is its bias."""

    def __init__(self, users: int, movies: int) -> None:
        super().__init__()
        self.users, self.movies = nn.Embedding(users, WIDTH), nn.Embedding(movies, WIDTH)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.05)

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        user, movie = self.users(pairs[:, 0]), self.movies(pairs[:, 1])
        return (user[:, 1:] * movie[:, 1:]).sum(1) + user[:, 0] + movie[:, 0]

    def rows(self) -> torch.Tensor:
        return torch.cat([weight.detach().clone() for weight in self.parameters()])


def main(folder: Path) -> None:
    data, report = read_movielens(folder), Report()
    columns = (torch.from_numpy(data.features[key].ids) for key in ("user", "movie"))
    pairs = torch.stack([ids.unique(return_inverse=True)[1] for ids in columns], 1)
    labels, held_out = torch.from_numpy(data.labels).float(), torch.from_numpy(data.held_out)
    torch.manual_seed(0)
    start, known = Factors(*(pairs.amax(0) + 1).tolist()), (~held_out).nonzero().flatten()
    batches = [b for _ in range(EPOCHS) for b in known[torch.randperm(len(known))].split(BATCH)]
    with rb.local_cluster(2) as cluster:
        for name, make in OPTIMIZERS.items():
            plain, ours = copy.deepcopy(start), copy.deepcopy(start)
            scores = []
            for model in (plain, rb.offload(ours, cluster, if_exists="reset")):
                optimizer = make(model.parameters())
                for batch in batches:
                    optimizer.zero_grad()
                    nn.BCEWithLogitsLoss()(model(pairs[batch]), labels[batch]).backward()
                    optimizer.step()
                scores.append(
                    auc(model(pairs[held_out]).detach().numpy(), labels[held_out].numpy())
                )
            apart = (ours.rows() - plain.rows()).norm() / (plain.rows() - start.rows()).norm()
            print(f"{name}: an AUC of {scores[0]:.6f} in torch, and {scores[1]:.6f} offloaded")
            report.at_most(
                f"{name}: AUC apart", 1e6 * abs(scores[0] - scores[1]), 200, "millionths"
            )
            report.at_most(
                f"{name}: rows apart", 1e6 * apart, 5000, "millionths of the way trained"
            )
    report.conclude()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
