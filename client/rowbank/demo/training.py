"""The training loop and its score. Neither knows where the tables live."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import rowbank as rb
from rowbank.demo.dataset import Dataset, Floats, Ints
from rowbank.demo.model import ClickModel

_BATCH = 256
_MIN_STEPS_AN_EPOCH = 8  # A file of a few hundred rows gets smaller batches.
_EVALUATION_BATCH = 4096


@dataclass(frozen=True)
class Result:
    auc: float
    steps: int
    steps_a_second: float


def schedule(data: Dataset, epochs: int, seed: int) -> list[Ints]:
    """The examples of each step: every training example once an epoch, shuffled."""
    rng = np.random.default_rng(seed)
    examples = np.flatnonzero(~data.held_out)
    steps = min(len(examples), max(_MIN_STEPS_AN_EPOCH, -(-len(examples) // _BATCH)))
    return [
        step for _ in range(epochs) for step in np.array_split(rng.permutation(examples), steps)
    ]


def train(
    model: ClickModel, data: Dataset, steps: list[Ints], on_step: Callable[[float], None]
) -> Result:
    """Train, passing each step's mean loss to `on_step`, then score the held-out examples."""
    optimizers = model.optimizers()
    finished = []
    for examples in steps:
        batch = data.batch(examples)
        # A mean would shrink each row's gradient below Adagrad's eps and FP16's precision.
        loss = binary_cross_entropy_with_logits(model(batch), batch.labels, reduction="sum")
        loss.backward()
        # These gradients come from torch itself, and it warns unless told not to check them.
        with torch.sparse.check_sparse_tensor_invariants(enable=False):
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        on_step(loss.item() / len(examples))
        finished.append(time.perf_counter())
    # The clock starts after the first step, which may compile kernels.
    rate = (len(steps) - 1) / (finished[-1] - finished[0])
    return Result(_evaluate(model, data), len(steps), rate)


@torch.no_grad()
def _evaluate(model: ClickModel, data: Dataset) -> float:
    examples = np.flatnonzero(data.held_out)
    parts = np.array_split(examples, -(-len(examples) // _EVALUATION_BATCH))
    scores = torch.cat([model(data.batch(part)) for part in parts])
    if not scores.isfinite().all():
        raise rb.Error("training diverged: the model's scores are not finite")
    return auc(scores.numpy(), data.labels[examples])


def auc(scores: Floats, labels: Floats) -> float:
    """The chance that a positive example outscores a negative one. A tie counts half."""
    negative, positive = np.sort(scores[labels == 0]), scores[labels == 1]
    below = np.searchsorted(negative, positive, side="left")
    below_or_tied = np.searchsorted(negative, positive, side="right")
    return float((below + below_or_tied).mean() / (2 * len(negative)))
