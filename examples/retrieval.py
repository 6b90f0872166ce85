"""Train two towers on MovieLens, serve from a mirror meanwhile, and ship an INT8 copy.

python examples/retrieval.py ml-latest-small   # Uses $ROWBANK_SHARDS, or starts its own shards.

MovieLens is by GroupLens Research, University of Minnesota (Harper and Konstan, 2015).
"""

import io
import os
import sys
from pathlib import Path

import torch
from torch import nn

import rowbank as rb
from rowbank.demo.movielens import read_movielens

WIDTH, BATCH, EPOCHS, K = 64, 512, 5, 20


class Ratings:
    """The movies that each user liked: the earlier four fifths, and the rest to predict."""

    def __init__(self, folder: Path) -> None:
        data = read_movielens(folder)
        users, movies = (torch.from_numpy(data.features[key].ids) for key in ("user", "movie"))
        liked, later = torch.from_numpy(data.labels > 0), torch.from_numpy(data.held_out)
        self.pairs = torch.stack([users, movies], 1)[liked & ~later]
        self.movies = self.pairs[:, 1].unique()
        self.users = users[liked & later].unique()
        self.seen = [movies[~later & (users == user)] for user in self.users]
        self.wanted = [movies[liked & later & (users == user)] for user in self.users]

    def recall(self, ranked: torch.Tensor) -> float:
        found = [torch.isin(own, top).float().mean() for own, top in zip(self.wanted, ranked)]
        return torch.stack(found).mean().item()


def towers(cluster: rb.Cluster) -> nn.ModuleDict:
    """The tables have open ids, so MovieLens's own serve as they are."""
    model = nn.ModuleDict({n: nn.Embedding(1, WIDTH, device="meta") for n in ("users", "movies")})
    settings = {"num_embeddings": None, "init": rb.init.Uniform(-0.125, 0.125)}
    return rb.offload(model, cluster, overrides={"*": settings}, if_exists="reset")


def rank_on_shards(cluster: rb.Cluster, ratings: Ratings) -> torch.Tensor:
    queries = cluster.table("users").read(ratings.users)
    return cluster.table("movies").topk(queries, K, exclude=ratings.seen)[0]


@torch.no_grad()
def rank_here(model: nn.ModuleDict, ratings: Ratings) -> torch.Tensor:
    scores = model["users"](ratings.users) @ model["movies"](ratings.movies).T
    for own, seen in zip(scores, ratings.seen):
        own[torch.isin(ratings.movies, seen)] = -torch.inf
    return ratings.movies[scores.topk(K).indices]


def train(model: nn.ModuleDict, optimizer: torch.optim.Optimizer, ratings: Ratings) -> None:
    """For one epoch. Each liked movie competes with a batch's worth of random ones."""
    for pairs in ratings.pairs[torch.randperm(len(ratings.pairs))].split(BATCH):
        others = ratings.movies[torch.randint(len(ratings.movies), (BATCH,))]
        users, movies = (
            model["users"](pairs[:, 0]),
            model["movies"](torch.cat([pairs[:, 1], others])),
        )
        liked, rivals = movies.split([len(pairs), BATCH])
        scores = torch.cat([(users * liked).sum(1, keepdim=True), users @ rivals.T], 1)
        (-scores.log_softmax(1)[:, 0].sum()).backward()
        optimizer.step()
        optimizer.zero_grad()


def main(folder: Path) -> None:
    torch.manual_seed(0)
    ratings, name = Ratings(folder), "retrieval-example"

    def report(what: str, ranked: torch.Tensor, more: str = "") -> None:
        print(f"{what:20} recall@{K} {ratings.recall(ranked):.4f}{more}")

    shared = "ROWBANK_SHARDS" in os.environ
    with (
        rb.connect(namespace=name) if shared else rb.local_cluster(2, namespace=name) as cluster,
        rb.connect(cluster.addresses[:1], f"{name}-serving") as serving,
    ):
        model = towers(cluster)
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
        for _ in range(EPOCHS):
            # `rowbank mirror --every 5s` does this from a process of its own.
            cluster.mirror(serving, dtype="fp16")
            step = serving.table("users").step
            report(f"mirror at step {step}", rank_on_shards(serving, ratings))
            train(model, optimizer, ratings)
        report("topk", rank_on_shards(cluster, ratings))
        report("plain torch", rank_here(model, ratings))
        for dtype in ("fp32", "fp16", "int8", "int4"):
            local = rb.localize(model, dtype)
            torch.save(local, file := io.BytesIO())
            report(dtype, rank_here(local, ratings), f"  {file.tell() / 1e6:.2f} MB")
            if dtype == "int8":
                Path("towers-int8.pt").write_bytes(file.getvalue())
    print("towers-int8.pt needs only torch: torch.load(path, weights_only=False)")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
