"""Predict the next item of a session with attention over its history. Items are 64-bit hashes.

python examples/sequence.py     # Uses $ROWBANK_SHARDS, or else starts two shards of its own.
"""

import os
from collections.abc import Iterator

import torch
from torch import nn

import rowbank as rb

ITEMS, WIDTH, LONGEST, BATCH, STEPS = 300, 32, 12, 128, 150


class NextItem(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(1, WIDTH, device="meta")  # `main` opens it to every id.
        self.attention = nn.MultiheadAttention(WIDTH, num_heads=2, batch_first=True)

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Each session's score for every session's next item."""
        following, history = self.items(ids).split([1, LONGEST], dim=1)
        padding = torch.arange(LONGEST) >= lengths[:, None]
        latest = history[:, :1]
        context, _ = self.attention(latest, history, history, key_padding_mask=padding)
        return (latest + context).squeeze(1) @ following.squeeze(1).T


def sessions() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each session's next item and then its history, newest first; and the histories' lengths.

    Each item tends to be followed by one other.
    """
    hashes, follower = torch.randint(-(2**63), 2**63 - 1, (ITEMS,)), torch.randperm(ITEMS)
    for _ in range(STEPS + 1):
        history = torch.randint(ITEMS, (BATCH, LONGEST))
        items = torch.cat([follower[history[:, :1]], history], dim=1)
        yield hashes[items], torch.randint(1, LONGEST + 1, (BATCH,))


def main() -> None:
    torch.manual_seed(0)
    shared = "ROWBANK_SHARDS" in os.environ
    with rb.connect(namespace="sequence-example") if shared else rb.local_cluster(2) as cluster:
        # With no num_embeddings, every 64-bit id has a row of its own.
        overrides = {"items": {"num_embeddings": None}}
        model = rb.offload(NextItem(), cluster, overrides=overrides, if_exists="reset")
        nn.init.normal_(model.items.weight, std=0.1)  # The shards draw each row when it is used.
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
        batches = rb.prefetch(sessions(), model, features=lambda batch: batch[0])
        for step, (ids, lengths) in enumerate(batches):
            loss = nn.functional.cross_entropy(model(ids, lengths), torch.arange(BATCH))
            loss.backward()
            optimizer.step()  # The shards update their rows.
            optimizer.zero_grad()
            if step % 30 == 0:
                print(f"step {step:3}  loss {loss.item():.3f}")
        print(f"{len(cluster.table('items'))} items have a row")


if __name__ == "__main__":
    main()
