"""The embedding tables in a model, and which of them the caller wants."""

import collections
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from rowbank_proto.errors import InvalidInput

from ..modules.base import RemoteModule
from ..utils.checks import names_in
from ..utils.torch_private import COMPILED_CHILD, children_of, parameters_of

BAGS, SEQUENCES = "EmbeddingBagCollection", "EmbeddingCollection"
PROCESSED = "FeatureProcessedEmbeddingBagCollection"
_ROOT_NAME = "embedding"  # For a model that is itself one table.


def base_of(module: nn.Module) -> type[nn.Module] | None:
    """The class, of those that hold tables, that the module is an instance of."""
    bases: list[Any] = [nn.Embedding, nn.EmbeddingBag]
    for source, names in (
        ("torchrec.modules.embedding_modules", (BAGS, SEQUENCES)),
        ("torchrec.modules.fp_embedding_modules", (PROCESSED,)),
    ):
        if source in sys.modules:  # Otherwise the model can hold none of them.
            bases += [getattr(sys.modules[source], name) for name in names]
    return next((base for base in bases if isinstance(module, base)), None)


def kind_of(module: nn.Module) -> str | None:
    base = base_of(module)
    return base.__name__ if base else None


def holders_in(collection: Any) -> list[tuple[Any, Any]]:
    """A TorchRec collection's configs, each with the torch module that holds its weight."""
    if kind_of(collection) == BAGS:
        configs, holders = collection.embedding_bag_configs(), collection.embedding_bags
    else:
        configs, holders = collection.embedding_configs(), collection.embeddings
    return [(config, holders[config.name]) for config in configs]


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every path to every module, but for those inside collections."""
    yield path, module
    if kind_of(module) not in (BAGS, SEQUENCES) and not isinstance(module, RemoteModule):
        for name, child in children_of(module).items():
            if child is not None:
                # A table has the same name whether or not the model is compiled.
                steps = (path, "" if name == COMPILED_CHILD else name)
                yield from walk(child, ".".join(filter(None, steps)))


def memory_of(tensor: torch.Tensor) -> int:
    """A number that a plain tensor shares with its views, for as long as one of them lives."""
    return id(tensor.untyped_storage() if is_plain(tensor) else tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (nn.Parameter, torch.Tensor) and tensor.layout == torch.strided


@dataclass(eq=False)
class Use:
    """One module's use of a weight."""

    owner: Any  # A collection, or the holder itself.
    holder: Any  # The nn.Embedding or nn.EmbeddingBag.
    config: Any  # TorchRec's, in a collection.
    name: str
    aliases: list[str] = field(default_factory=list)  # What patterns are matched against.

    def matches(self, pattern: str) -> bool:
        return any(alias == pattern or fnmatchcase(alias, pattern) for alias in self.aliases)


def find_uses(model: nn.Module) -> list[Use]:
    paths: dict[nn.Module, list[str]] = {}
    for path, module in walk(model):
        paths.setdefault(module, []).append(path or _ROOT_NAME)
    uses = []
    for module, own in paths.items():
        if kind_of(module) in (BAGS, SEQUENCES):
            uses += [Use(module, held, c, c.name, [c.name]) for c, held in holders_in(module)]
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            uses.append(Use(module, module, None, own[0], own))
    weights = collections.defaultdict(set)
    for use in uses:
        weights[use.name].add(id(parameters_of(use.holder).get("weight", use.holder)))
    for use in uses:
        if use.config and len(weights[use.name]) > 1:
            use.name = f"{paths[use.owner][0]}.{use.name}"
            use.aliases.append(use.name)
    return uses


def matching(uses: Sequence[Use], pattern: str, what: str) -> list[Use]:
    found = [use for use in uses if use.matches(pattern)]
    if not found:
        names = [use.name for use in uses]
        raise InvalidInput(f"{what} has {pattern!r}, which matches none of the tables {names[:40]}")
    return found


def choose(uses: list[Use], include: Any, exclude: Any) -> list[Use]:
    def matched(patterns: Any, what: str) -> set[Use]:
        patterns = names_in([patterns] if isinstance(patterns, str) else patterns, what)
        return {use for pattern in patterns for use in matching(uses, pattern, what)}

    if not uses:
        raise InvalidInput(
            "the model has nothing to offload: no nn.Embedding, nn.EmbeddingBag or TorchRec"
            " collection is among its modules"
        )
    wanted = set(uses) if include is None else matched(include, "include")
    wanted -= set() if exclude is None else matched(exclude, "exclude")
    if not wanted:
        raise InvalidInput("include and exclude leave no table to offload")
    return [use for use in uses if use in wanted]
