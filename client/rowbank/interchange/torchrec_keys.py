"""Finding a model's values in a flattened checkpoint, however its state dict was nested."""

import collections
import logging
from collections.abc import Iterator
from typing import Any

from rowbank_proto.errors import InvalidInput, TableNotFound

from ..checkpoint.manifest import Folder
from .dcp_metadata import DcpEntry, read_entries
from .torchrec_model import KeyedModel, in_collection, key_path

log = logging.getLogger("rowbank")


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """Each way to divide a key after a dot, from the empty prefix on."""
    yield "", key
    yield from ((key[: at + 1], key[at + 1 :]) for at, sign in enumerate(key) if sign == ".")


def _managed(key: str) -> str | None:
    """A weight's key if a managed-collision module were around its collection."""
    place = in_collection(key)
    return place and f"{place[0]}_embedding_module.{key.removeprefix(place[0])}"


class SavedKeys:
    """Its methods take the keys of the model's `state_dict`, and give those of the checkpoint."""

    def __init__(self, folder: Folder, model: KeyedModel, model_key: Any) -> None:
        self.folder = folder
        self.entries: dict[str, DcpEntry] = read_entries(folder)
        self._own = {key: key for key in (*model.tables, *model.dense)}
        self._own |= {managed: key for key in model.tables if (managed := _managed(key))}
        if model_key is None:
            self._prefix = self._find_prefix()
        else:
            self._prefix = "".join(f"{part}." for part in key_path(model_key, "model_key"))
        self._values = {
            own: self._prefix + key
            for key, own in self._own.items()
            if self._prefix + key in self.entries
        }
        self._check_complete(model)
        self._states: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
        unused, values = [], set(self._values.values())
        for key, entry in self.entries.items():
            if key in values or self._note_state(key) or "managed_collision_modules." in key:
                continue
            if key.startswith(self._prefix) and entry.shape:
                unused.append(key)
        if unused:
            log.warning("the model has no place for %s of %s", unused[:20], folder)

    def value(self, key: str) -> str:
        return self._values[key]

    def state(self, key: str) -> dict[str, str]:
        """A parameter's optimizer state, by name."""
        found: dict[str, str] = {}
        for name, saved in self._states[key]:
            if found.setdefault(name, saved) != saved:
                raise InvalidInput(
                    f"{self.folder} has two optimizers' state for {key!r}, in {found[name]!r} and"
                    f" {saved!r}; save it with one, or pass weights_only=True"
                )
        return found

    def id_map(self, key: str) -> tuple[str, str] | None:
        """A managed-collision table's raw ids, and the slot of each."""
        if self._values[key] == self._prefix + key or not (place := in_collection(key)):
            return None
        module = f"{self._prefix}{place[0]}_managed_collision_collection"
        module = f"{module}._managed_collision_modules.{place[1]}"
        found = f"{module}._mch_sorted_raw_ids", f"{module}._mch_remapped_ids_mapping"
        if not self.entries.keys() >= set(found):
            raise InvalidInput(
                f"{self.folder} has {key!r} under managed collision, without {found[0]!r}; only the"
                " id map of MCHManagedCollisionModule can be read"
            )
        return found

    def _find_prefix(self) -> str:
        counts = collections.Counter(
            prefix for key in self.entries for prefix, rest in _splits(key) if rest in self._own
        )
        most = max(counts.values(), default=0)
        best = [prefix for prefix, count in counts.items() if count == most]
        if len(best) > 1:
            raise InvalidInput(
                f"{self.folder} has the model's keys under each of"
                f" {sorted(prefix[:-1] for prefix in best)}; choose one with model_key="
            )
        return best[0] if best else ""

    def _check_complete(self, model: KeyedModel) -> None:
        for key in (*model.tables, *model.dense):
            if key in self._values:
                continue
            has = sorted(own for own in self.entries if own.endswith(".weight"))[:20]
            end = f"{self._prefix + key!r}; its weights are {has}. Give the model the modules and"
            end += " names that it was saved with"
            if table := model.tables.get(key):
                raise TableNotFound(f"{self.folder} lacks table {table.name!r}, at {end}")
            raise InvalidInput(f"{self.folder} lacks {end}")

    def _note_state(self, key: str) -> bool:
        """Such a key has "state", perhaps an optimizer's name, the parameter's key, and a name."""
        for _, rest in _splits(f".{key}".partition(".state.")[2]):
            for weight, name in reversed(list(_splits(rest))):
                if own := self._own.get(weight[:-1]):
                    self._states[own].append((name, key))
                    return True
        return False
