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
    def __init__(self, cluster: rb.Cluster) -> None:
        super().__init__()
        # With no num_embeddings, every 64-bit id has a row of its own.
        items = rb.Table("items", WIDTH, feature_names=["history", "next"])
        self.items = rb.EmbeddingCollection(
            cluster, [items], optimizer=rb.optim.RowWiseAdagrad(lr=0.2), if_exists="reset"
        )
        self.attention = nn.MultiheadAttention(WIDTH, num_heads=2, batch_first=True)

    def forward(self, batch: rb.JaggedBatch) -> torch.Tensor:
        """Each session's score for every session's next item."""
        rows = self.items(batch)
        history, lengths = rows["history"].to_padded_dense(LONGEST), rows["history"].lengths()
        padding = torch.arange(LONGEST) >= lengths[:, None]
        latest = history[:, :1]
        context, _ = self.attention(latest, history, history, key_padding_mask=padding)
        return (latest + context).squeeze(1) @ rows["next"].values().T


def sessions() -> Iterator[rb.JaggedBatch]:
    """Each item tends to be followed by one other. Histories are newest first."""
    hashes, follower = torch.randint(-(2**63), 2**63 - 1, (ITEMS,)), torch.randperm(ITEMS)
    for _ in range(STEPS + 1):
        lengths = torch.randint(1, LONGEST + 1, (BATCH,))
        history = torch.randint(ITEMS, (int(lengths.sum()),))
        following = follower[history[lengths.cumsum(0) - lengths]]
        yield rb.JaggedBatch(
            ["history", "next"],
            values=hashes[torch.cat([history, following])],
            lengths=torch.cat([lengths, torch.ones_like(lengths)]),
        )


def main() -> None:
    torch.manual_seed(0)
    shared = "ROWBANK_SHARDS" in os.environ
    with rb.connect(namespace="sequence-example") if shared else rb.local_cluster(2) as cluster:
        model = NextItem(cluster)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for step, batch in enumerate(rb.prefetch(sessions(), model)):
            loss = nn.functional.cross_entropy(model(batch), torch.arange(BATCH))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 30 == 0:
                print(f"step {step:3}  loss {loss.item():.3f}")
        print(f"{len(cluster.table('items'))} items have a row")


if __name__ == "__main__":
    main()
