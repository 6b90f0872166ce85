"""A made-up click log, so that the demo needs no download."""

import numpy as np

from rowbank.demo.dataset import Dataset, Ints, SparseColumn, TableShape, in_last_fifth

_USERS = 4_000
_ADS = 8_000
_TOPICS = 50
_TOPICS_A_PAGE = 4  # At most.


def generate_clicks(seed: int, examples: int = 50_000) -> Dataset:
    """Clicks that depend only on hidden traits of ids, so all skill comes from trained rows."""
    rng = np.random.default_rng(seed)
    user, ad = _popular(rng, _USERS, examples), _popular(rng, _ADS, examples)
    lengths = rng.integers(0, _TOPICS_A_PAGE + 1, examples)
    topics = rng.integers(0, _TOPICS, lengths.sum())
    page = np.repeat(np.arange(examples), lengths)

    logit = (
        rng.normal(size=_USERS)[user]
        + rng.normal(size=_ADS)[ad]
        + np.bincount(page, rng.normal(scale=0.5, size=_TOPICS)[topics], minlength=examples)
        - 1
    )
    return Dataset(
        description="a generated click log (made-up data; --data trains on MovieLens or Criteo)",
        tables=(
            TableShape("users", ("user",)),
            TableShape("ads", ("ad",)),
            TableShape("topics", ("topics",)),
        ),
        features={
            # Like hashes, these ids span all 63 bits: tables need no vocabulary.
            "user": SparseColumn.one_hot(rng.integers(0, 2**63, _USERS)[user]),
            "ad": SparseColumn.one_hot(rng.integers(0, 2**63, _ADS)[ad]),
            "topics": SparseColumn(topics, np.cumsum(lengths) - lengths, lengths),
        },
        dense=np.zeros((examples, 0), np.float32),
        labels=(rng.logistic(size=examples) < logit).astype(np.float32),
        held_out=in_last_fifth(np.arange(examples), examples),
    )


def _popular(rng: np.random.Generator, choices: int, size: int) -> Ints:
    """A few choices come up all the time and most rarely, which is what a hot tier is for."""
    weights = 1 / np.arange(10, choices + 10)
    return rng.choice(choices, size, p=weights / weights.sum())
