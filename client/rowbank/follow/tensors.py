"""Tensors that stand for part of a followed table, or of its gradient, and have no values here.

An operation on one fetches the real values, runs, and stores them again if it changed them. Where
torch would return a view, the result is lazy too: it remembers how to get from those values to the
view, and does so anew each time it is used. So no view is ever stale, and no write is lost.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.errors import InvalidInput

from ..checks import integer_array
from ..direct.table_array import MAX_WHOLE_BYTES
from ..direct.views import is_view_of, name_of
from ..torch_private import (
    TENSOR_MEMORY,
    TENSOR_METADATA,
    is_mutating,
    native,
    not_compiled,
    tensor_without_storage,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
    version_of,
)
from ..tracing import refuse_tracing
from .graph import attach_rows, trains
from .table import FollowedTable

# These properties need a tensor's values.
_COMPUTED = {"T", "mT", "H", "mH", "real", "imag", "data", "__cuda_array_interface__"}
_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "__len__"),
    *("is_contiguous", "element_size", "is_floating_point", "is_complex", "is_signed", "is_conj"),
    *("is_neg", "is_inference", "is_pinned", "is_shared", "has_names", "get_device", "__hash__"),
    *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "__dir__"),
    *TENSOR_METADATA,
}
_CONVERSIONS = {"to", "cpu", "cuda", "float", "half", "bfloat16", "double", "type_as", "contiguous"}
_LIKES = {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}


class TableRows(NamedTuple):
    """The values behind a tensor: some of a table's rows, or all of them."""

    table: FollowedTable
    ids: NDArray[np.int64] | None = None  # Distinct and ascending.

    def fetch(self, tracked: bool, pinned: bool) -> torch.Tensor:
        with torch.inference_mode(False):  # Inference tensors do not count their changes.
            rows = self.table.read(self.ids, pinned)
        return attach_rows(rows, self.table, self.ids) if tracked and trains(self.table) else rows

    def store(self, values: torch.Tensor) -> None:
        self.table.write(self.ids, values)


class Recipe(NamedTuple):
    """How to make a lazy tensor's values."""

    source: Any  # TableRows, or anything else with a `table`, `fetch` and `store`.
    view: Callable[[torch.Tensor], torch.Tensor] | None = None
    tracked: bool = False  # Gradients flow through it to the table.

    def then(self, view: Callable[[torch.Tensor], torch.Tensor]) -> "Recipe":
        first, tracked = self.view, self.tracked and torch.is_grad_enabled()
        return Recipe(self.source, (lambda values: view(first(values))) if first else view, tracked)

    @property
    def is_table(self) -> bool:
        return self.view is None and isinstance(self.source, TableRows) and self.source.ids is None


def is_metadata(func: Any, name: str) -> bool:
    is_property = getattr(func, "__name__", "") in ("__get__", "__set__")
    return name in _METADATA or (is_property and name not in _COMPUTED)


class RemoteTensor(torch.Tensor):
    """What a followed parameter, its views and its gradient have in common."""

    _recipe: Recipe

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.detach().copy_(values)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        table = self._recipe.source.table.name
        return (
            f"<rowbank {type(self).__name__} of table {table!r}: {tuple(self.shape)}, {self.dtype}>"
        )

    def __format__(self, spec: str) -> str:
        return format(self.item() if self.dim() == 0 else repr(self), spec)

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def _detached(self) -> "RemoteTensor":
        return LazyView(self._recipe._replace(tracked=False), self)


class LazyView(RemoteTensor):
    """A view of a followed table or of its gradient."""

    def __new__(cls, recipe: Recipe, like: torch.Tensor) -> Any:
        with torch.inference_mode(False):
            view = tensor_without_storage(
                cls,
                like.shape,
                like.stride(),
                dtype=like.dtype,
                device=like.device,
                requires_grad=recipe.tracked and recipe.source.table.parameter.requires_grad,
            )
        view._recipe = recipe
        return view

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = name_of(func), args[0] if args else None
        setting = name == "requires_grad_" or (name, func.__name__) == ("requires_grad", "__set__")
        if setting and isinstance(first, LazyView):
            if (args[1] if len(args) > 1 else True) and not first._recipe.tracked:
                table = first._recipe.source.table.name
                raise InvalidInput(f"a view of table {table!r} cannot become a leaf; clone() it")
            first._recipe = first._recipe._replace(
                tracked=first._recipe.tracked and args[1:] != (False,)
            )
        if (setting or is_metadata(func, name)) and isinstance(first, LazyView):
            with native():
                if name.startswith("new"):  # On the view itself, torch would ask for its values.
                    args = (torch.empty(0, dtype=first.dtype, device=first.device), *args[1:])
                return func(*args, **kwargs or {})
        return operate(func, name, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached by operations that pass over `__torch_function__`, such as `torch.tensor`."""
        view = next(leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, LazyView))
        if is_mutating(func) and isinstance(args[0], LazyView):
            raise InvalidInput(f"{func} cannot write to {view!r}; use copy_")
        args, kwargs = tree_map_only(
            LazyView, lambda own: own.detach().clone(), (args, kwargs or {})
        )
        return func(*args, **kwargs)


def operate(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a torch function that has lazy arguments, fetching as little as it can."""
    first = args[0] if args else None
    if name == "detach":
        return args[0]._detached()
    if name in _CONVERSIONS:  # Only the first argument's values matter, and only if it changes.
        probes = tree_map_only(RemoteTensor, lambda own: own.new_empty(0), (args, kwargs))
        if not isinstance(first, RemoteTensor):
            return func(first, *probes[0][1:], **probes[1])
        if func(*probes[0], **probes[1]) is probes[0][0] and (
            name != "contiguous" or first.is_contiguous()
        ):
            return first
        args, kwargs = (first, *probes[0][1:]), probes[1]
    if isinstance(first, RemoteTensor):
        recipe = first._recipe
        refuse_tracing(recipe.source.table.name)
        if name in _LIKES:
            return _like(func, first, args[1:], kwargs)
        if recipe.is_table and (result := _on_table(func, name, recipe, args, kwargs)) is not None:
            return result[0]
    return _on_values(func, name, args, kwargs)


def _like(func: Any, tensor: RemoteTensor, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """Adagrad makes its state this way, so for a huge table a constant takes no memory."""
    if 4 * tensor.numel() <= MAX_WHOLE_BYTES:
        return func(tensor.new_empty(tensor.shape), *args, **kwargs)
    if func.__name__.startswith("rand"):
        tensor._recipe.source.table.check_whole()
    return func(tensor.new_empty([1] * tensor.dim()), *args, **kwargs).expand(tensor.shape)


def _on_table(func: Any, name: str, recipe: Recipe, args: Any, kwargs: Any) -> tuple[Any] | None:
    """The operations on a whole table that need only some rows, or none. None for the others."""
    tensor, table = args[0], recipe.source.table
    if name == "copy_" and isinstance(other := args[1] if len(args) > 1 else None, torch.Tensor):
        if not (
            isinstance(other, RemoteTensor)
            and other._recipe.is_table
            and other._recipe.source.table is table
        ):
            table.write(None, other if other.shape == table.shape else other.expand(table.shape))
        return (tensor,)
    if name == "index_select" and not kwargs and args[1] == 0:
        func, name, args = torch.Tensor.__getitem__, "__getitem__", (tensor, args[2])
    if name not in ("__getitem__", "__setitem__"):
        return None
    head, *rest = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
    ids, place = _select(table, head)
    if ids is None:
        return None
    like = tensor.new_empty(1, 1).expand(len(ids), table.dim)
    some = LazyView(Recipe(TableRows(table, ids), None, recipe.tracked), like)
    return (_on_values(func, name, (some, (place, *rest), *args[2:]), {}),)


def _select(table: FollowedTable, index: Any) -> tuple[NDArray[np.int64] | None, Any]:
    """The distinct ids that an index touches, or None for all, and that index into their rows."""
    rows = table.shape[0]
    if isinstance(index, slice):
        chosen = range(rows)[index]
        if len(chosen) == rows or chosen.step < 0:
            return None, index
        table.check_whole(len(chosen))
        return np.arange(chosen.start, chosen.stop, chosen.step), slice(None)
    if index is None or index is ...:
        return None, index
    mask = index if isinstance(index, torch.Tensor) else torch.as_tensor(index, device="cpu")
    if mask.dtype in (torch.bool, torch.uint8):
        return _select(table, mask.nonzero()[:, 0]) if mask.shape == (rows,) else (None, index)
    given = integer_array(index, f"an index into table {table.name!r}")
    if table.bound.spec.num_embeddings:
        given = np.where((-rows <= given) & (given < 0), given + rows, given)
    ids, places = np.unique(given, return_inverse=True)
    return ids, torch.from_numpy(places.reshape(given.shape)) if given.ndim else 0


def _on_values(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    lazy = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, RemoteTensor)}
    if not lazy:
        raise InvalidInput(f"{name} holds a rowbank table where it cannot be reached; clone() it")
    fetched = {}
    for at, tensor in lazy.items():
        source, view, tracked = tensor._recipe
        refuse_tracing(source.table.name)
        values = source.fetch(tracked, name in TENSOR_MEMORY)
        if name in TENSOR_MEMORY:  # The address must stay good for as long as the tensor lives.
            vars(tensor)["_pinned"] = values
        fetched[at], leaves[at] = (values, version_of(values)), view(values) if view else values

    def call(given: list[Any]) -> Any:
        own_args, own_kwargs = tree_unflatten(given, structure)
        return func(*own_args, **own_kwargs)

    try:
        result = call(leaves)
    except BaseException:
        for tensor in lazy.values():  # It may have changed the kept copy before it failed.
            tensor._recipe.source.table.forget_whole()
        raise
    changed = {
        values.data_ptr(): at
        for at, (values, version) in reversed(fetched.items())
        if version_of(values) != version
    }
    for at in changed.values():
        lazy[at]._recipe.source.store(fetched[at][0].detach())
    if isinstance(result, np.ndarray):  # It is a copy, so a write to it must not pass in silence.
        result = result.copy()
        result.flags.writeable = False
    results, shape = tree_flatten(result)
    for place, one in enumerate(results):
        for at, tensor in lazy.items() if type(one) is torch.Tensor else ():
            if one is leaves[at]:
                results[place] = tensor
            elif is_view_of(one, fetched[at][0]):
                others = [*leaves[:at], None, *leaves[at + 1 :]]
                results[place] = LazyView(
                    tensor._recipe.then(_viewer(call, others, at, place)), one
                )
            else:
                continue
            break
    return tree_unflatten(results, shape)


def _viewer(call: Any, others: list[Any], at: int, place: int) -> Callable[[torch.Tensor], Any]:
    """Repeats a call with new values as its argument `at`, and picks its result `place`."""
    return lambda values: tree_flatten(call([*others[:at], values, *others[at + 1 :]]))[0][place]
