import torch

import rowbank as rb


def bags_of(**features):
    """A batch from lists of bags."""
    bags = [bag for own in features.values() for bag in own]
    values = [row_id for bag in bags for row_id in bag]
    return rb.JaggedBatch(list(features), values, [len(bag) for bag in bags])


def random_batch(keys, samples, longest, rows, generator=None, weighted=False):
    lengths = torch.randint(longest + 1, (len(keys) * samples,), generator=generator)
    values = torch.randint(rows, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(values), generator=generator) if weighted else None
    return rb.JaggedBatch(keys, values, lengths, weights)


def train_on(module, ids):
    """One step in which each id, alone in its bag, has a gradient of ones."""
    ids = torch.as_tensor(ids)
    module(ids).sum().backward()


def total(cluster, figure):
    return sum(shard[figure] for shard in cluster.stats()["shards"])
