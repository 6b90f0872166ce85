"""nn.Embedding and nn.EmbeddingBag against torch, over all their arguments together."""

import random

import pytest
import torch
from torch import nn

from tests.models.modes import MODES, Twins
from tests.models.plain import close

ROWS = 9


def random_module(rng):
    settings = {
        "padding_idx": rng.choice([None, None, 0, 4, -1, -ROWS]),
        "max_norm": rng.choice([None, None, None, 0.8]),
        "norm_type": rng.choice([2.0, 1.0, float("inf")]),
        "scale_grad_by_freq": rng.random() < 0.2,
        "sparse": rng.random() < 0.3,
    }
    if is_bag := rng.random() < 0.7:
        settings["mode"] = rng.choice(["sum", "sum", "mean", "max"])
        settings["include_last_offset"] = rng.random() < 0.4
    kind, width = nn.EmbeddingBag if is_bag else nn.Embedding, rng.choice([1, 3, 8])
    if rng.random() < 0.3:  # Its padding row is not zero.
        return kind.from_pretrained(torch.randn(ROWS, width), freeze=False, **settings)
    return kind(ROWS, width, **settings)


def random_arguments(rng, module):
    dtype = rng.choice([torch.int64, torch.int32])

    def ids(*shape):
        drawn = torch.randint(ROWS, (*shape, 2), dtype=dtype)[..., 0]  # Not contiguous.
        return drawn if rng.random() < 0.5 else drawn.contiguous()

    if isinstance(module, nn.Embedding):
        return [ids(*rng.choice([(), (0,), (7,), (2, 0), (3, 4), (2, 1, 5)]))]
    if rng.random() < 0.3:
        arguments = [ids(rng.randint(1, 4), rng.randint(1, 5)), None]
    else:
        lengths = [rng.choice([0, 0, 1, 2, 6]) for _ in range(rng.randint(1, 5))]
        edges = torch.tensor([0, *lengths]).cumsum(0).to(dtype)
        arguments = [ids(sum(lengths)), edges if module.include_last_offset else edges[:-1]]
    if rng.random() < (0.5 if module.mode == "sum" else 0.05):
        arguments.append(torch.randn(arguments[0].shape, requires_grad=rng.random() < 0.5))
    return arguments


def attempt(model, arguments, seed):
    """The output and the per-sample weights' gradient, or None if the arguments are refused."""
    arguments = [a if a is None else a.detach().requires_grad_(a.requires_grad) for a in arguments]
    try:
        out = model[0](*arguments)
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(seed)))
    except (RuntimeError, ValueError, IndexError):
        return None
    return out.detach(), arguments[2].grad if len(arguments) > 2 else None


@pytest.mark.parametrize("seed", range(6))
def test_any_arguments_give_torchs_result(seed, cluster):
    rng, compared = random.Random(seed), 0
    torch.manual_seed(seed)
    for _ in range(25):
        model = nn.Sequential(random_module(rng))
        pair = Twins(cluster, rng.choice(list(MODES)), model, if_exists="reset")
        for step in range(3):
            arguments = random_arguments(rng, model[0])
            if (theirs := attempt(pair.plain, arguments, step)) is None:
                break  # Torch may have changed its weight before it failed.
            ours = attempt(pair.model, arguments, step)
            assert ours is not None, (model, arguments)
            close(ours, theirs)
            pair.step()
            compared += 1
    assert compared > 50
