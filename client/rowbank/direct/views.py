"""Tensors whose values stay on the shards until an operation needs them."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.errors import Error, InvalidInput
from rowbank_proto.sizes import format_size

from ..checks import integer_array
from ..tables.bound import BoundTable
from ..torch_private import (
    TENSOR_MEMORY,
    TENSOR_METADATA,
    is_mutating,
    native,
    not_compiled,
    tensor_without_storage,
    tree_map_only,
    version_of,
)
from ..tracing import refuse_tracing
from .notices import warn_once
from .table_array import TableArray

MAX_PICKLED_BYTES = 1 << 30  # The limit for one tensor.

_SIZES = {"shape", "size", "numel", "nelement", "nbytes", "__len__"}
_PROPERTIES = {
    *("dtype", "device", "layout", "names", "ndim", "dim", "ndimension", "get_device"),
    *("element_size", "itemsize", "requires_grad", "grad", "grad_fn", *TENSOR_METADATA),
    *("is_leaf", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized"),
    *("is_floating_point", "is_complex", "is_contiguous", "__hash__", "__dir__"),
}
_MEMORY = {*TENSOR_MEMORY, "share_memory_"}
_CONVERSIONS = {"to", "cpu", "float", "half", "bfloat16", "contiguous"}
_EXPORTS = {"numpy", "__array__", "__dlpack__"}
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_ASSIGNMENTS |= {"__ipow__", "__imod__", "__ifloordiv__"}


class Owner(Protocol):
    """The module whose `weight` a view is."""

    def _trains(self, table: BoundTable) -> bool: ...
    def _set_training(self, table: BoundTable, on: bool) -> None: ...
    def _gradient_of(self, array: TableArray) -> torch.Tensor | None: ...


@dataclass(frozen=True)
class WriteBack:
    """Fetched rows and where they came from. Call it to write them back."""

    array: TableArray
    ids: NDArray[np.int64] | None  # None for all.
    values: torch.Tensor

    def __call__(self) -> None:
        if self.ids is None:
            self.array.write_all(self.values)
        else:
            self.array.write(self.ids, self.values)

    def refresh(self) -> None:
        """Catch up with the table, or writing one element would put back all the old ones."""
        array = self.array
        self.values.data.copy_(array.read_all() if self.ids is None else array.read(self.ids))


def _warn_of_copy(array: TableArray) -> None:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((__name__, "torch.")):
        frame = frame.f_back
    if not frame.f_globals.get("__name__", "").startswith("rowbank."):
        warn_once(
            array.bound,
            f"an array made from {array.name} is a copy, so writing to it does not change the"
            " table. Write with weight.copy_(rows) or weight[ids] = rows; to read without this"
            " warning, call clone() first",
        )


def _changes_nothing(func: Any, view: torch.Tensor, args: Any, kwargs: Any) -> bool:
    """Whether torch would answer this conversion with the very same tensor."""

    def empty(like: Any) -> torch.Tensor:
        return torch.empty((0,) * like.ndim, dtype=like.dtype, device=like.device)

    probe = empty(view)
    args, kwargs = tree_map_only(TableView, empty, (args, kwargs or {}))
    return func(probe, *args, **kwargs) is probe


def name_of(func: Any) -> str:
    """The name of a function that reached `__torch_function__`, or of the property that it is."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def is_view_of(result: torch.Tensor, values: torch.Tensor) -> bool:
    return result.layout == torch.strided and result.untyped_storage() is values.untyped_storage()


def _run(func: Any, args: Any, kwargs: Any, fetch: Callable[[Any], Any], kind: type) -> Any:
    """Call `func` on real tensors, and store those that it changes.

    `fetch` turns an argument of the given kind into a real tensor and the way to store that.
    """
    fetched: dict[int, tuple[Any, torch.Tensor, int, WriteBack]] = {}

    def unwrap(argument: Any) -> torch.Tensor:
        if id(argument) not in fetched:
            with torch.inference_mode(False):  # Inference tensors do not count their changes.
                values, store = fetch(argument)
            fetched[id(argument)] = (argument, values, version_of(values), store)
        return fetched[id(argument)][1]

    args, kwargs = tree_map_only(kind, unwrap, (args, kwargs or {}))
    result = func(*args, **kwargs)
    for argument, values, version, store in fetched.values():
        if name_of(func) in _EXPORTS:
            _warn_of_copy(store.array)
        if version_of(values) != version:
            store()
            if result is values:
                return argument
        elif result is values:
            return _tie(values, store, values)
        else:
            result = tree_map_only(torch.Tensor, functools.partial(_tie, values, store), result)
    return result


def _tie(values: torch.Tensor, store: WriteBack, result: torch.Tensor) -> torch.Tensor:
    """Where torch gives a view, writing to it must reach the table."""
    if type(result) is not torch.Tensor or not is_view_of(result, values):
        return result
    fetched_rows = result.as_subclass(_FetchedRows)
    fetched_rows._store = store
    return fetched_rows


class _FetchedRows(torch.Tensor):
    """Rows that have been fetched, and are written back after a change in place."""

    _store: WriteBack

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, named = name_of(func), kwargs or {}
        target = named.get("out")
        if name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")):
            target = args[0] if args else named.get("tensor")
        if isinstance(target, _FetchedRows) and name != "requires_grad_":
            target._store.refresh()
        return _run(func, args, kwargs, lambda rows: (rows._plain(), rows._store), _FetchedRows)

    def _plain(self) -> torch.Tensor:
        with native():
            return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._plain().clone()


class TableView(torch.Tensor):
    """A table's weights or state. Indexing fetches only the rows named; copy_ writes."""

    _array: TableArray
    _owner: Owner | None

    def __new__(cls, array: TableArray, owner: Owner | None = None) -> "TableView":
        """A view with an `owner` stands for a parameter, so it must not lose a gradient."""
        shape = (array.rows * array.is_dense, *array.row_shape)
        host = torch.device("cpu")
        view = tensor_without_storage(cls, shape, dtype=array.dtype, device=host)
        view._array, view._owner = array, owner
        return view

    @property
    def _guarded(self) -> bool:
        return self._owner is not None and self._owner._trains(self._array.bound)

    @not_compiled
    def full_tensor(self) -> torch.Tensor:
        """All the rows, as a plain tensor on the host."""
        refuse_tracing(self._array.bound.name)
        return self._array.read_all()

    @not_compiled
    def detach(self) -> "TableView":
        return TableView(self._array)

    @property
    def data(self) -> "TableView":
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.copy_(values)

    @not_compiled
    def copy_(self, other: Any, non_blocking: bool = False) -> "TableView":
        """Write every row. Optimizer state is kept, as it is in torch."""
        array = self._array
        if isinstance(other, TableView) and array.is_same(other._array):
            return self
        shape = array.shape
        if not isinstance(other, torch.Tensor) or other.is_meta or other.layout != torch.strided:
            raise InvalidInput(f"{array.name} can be copied only from a dense tensor with data")
        if isinstance(other, TableView) and other._array.state:
            other = other.full_tensor()  # Each slice of it would scan the whole table.
        try:
            source = other.detach() if other.shape == shape else other.detach().expand(shape)
        except RuntimeError:
            raise InvalidInput(
                f"a tensor of shape {tuple(other.shape)} does not fit {array.name}, of {shape}"
            ) from None
        array.write_all(source)
        return self

    @not_compiled
    def __getitem__(self, index: Any) -> torch.Tensor:
        with torch.inference_mode(False):
            values, store, index = self._select(index)
        if self._guarded and torch.is_grad_enabled():
            values.requires_grad_().register_hook(self._refuse_gradient)
        return _tie(values, store, values[index])

    @not_compiled
    def __setitem__(self, index: Any, new: Any) -> None:
        values, store, index = self._select(index)
        with torch.no_grad():
            values[index] = new
        store()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        array = self._array
        shape = " x ".join(map(str, (array.rows or "open ids", *array.row_shape)))
        return f"<rowbank view of {array.name}: {shape}, {array.dtype}>"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._copy()

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if args and isinstance(view := args[0], TableView):
            if name in _CONVERSIONS and _changes_nothing(func, view, args[1:], kwargs):
                return view
            if view._owner is not None:
                getting = func.__name__ == "__get__"
                if name == "grad" and getting:
                    return view._owner._gradient_of(view._array)
                if name == "requires_grad" and getting:
                    return view._guarded
                if name in ("requires_grad", "requires_grad_"):
                    on = args[1] if len(args) > 1 else (kwargs or {}).get("requires_grad", True)
                    view._owner._set_training(view._array.bound, on)
                    return view if name == "requires_grad_" else None
            if name == "requires_grad_" or (name, func.__name__) == ("requires_grad", "__set__"):
                raise InvalidInput(
                    f"{view._array.name} cannot be a parameter: use rb.offload(...,"
                    ' optimizer="follow") for that, or full_tensor() for a copy'
                )
            if name in _MEMORY:
                raise InvalidInput(f"{view._array.name} cannot give {name}(); use full_tensor()")
            if name == "detach":
                return view.detach()
            if name in _SIZES:
                _ = view._array.shape
            if name in _SIZES or name in _PROPERTIES:
                with native():
                    return func(*args, **kwargs or {})
        # A change to the view itself, as by torch.nn.init, loses no gradient.
        changed = args[0] if args else (kwargs or {}).get("tensor")
        exempt = changed if name.endswith("_") and not name.endswith("__") else None

        def fetch(view: TableView) -> tuple[torch.Tensor, WriteBack]:
            if view._guarded and training and view is not exempt:
                view._refuse_gradient()
            return view._fetch_all()

        training = torch.is_grad_enabled()
        return _run(func, args, kwargs, fetch, TableView)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached by operations that pass over `__torch_function__`, such as `torch.tensor`."""
        if is_mutating(func) and isinstance(args[0], TableView):
            raise InvalidInput(f"{func} cannot write to {args[0]._array.name}; use copy_")
        args, kwargs = tree_map_only(TableView, TableView.full_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _refuse_gradient(self, *_: Any) -> NoReturn:
        raise InvalidInput(
            f"no gradient can reach {self._array.name} through .weight; call the module to train"
            ' it, read .weight under torch.no_grad(), or use rb.offload(..., optimizer="follow")'
        )

    def _copy(self) -> torch.Tensor:
        if self.nbytes > MAX_PICKLED_BYTES:
            raise Error(
                f"{self._array.name} would take {format_size(self.nbytes)}, and torch.save and"
                f" deepcopy take up to {format_size(MAX_PICKLED_BYTES)} a tensor. Use cluster.save,"
                " with rb.dense_state_dict(model) as its extra"
            )
        return self.full_tensor()

    def _fetch_all(self) -> tuple[torch.Tensor, WriteBack]:
        values = self.full_tensor()
        return values, WriteBack(self._array, None, values)

    def _select(self, index: Any) -> tuple[torch.Tensor, WriteBack, Any]:
        """The rows that an index touches, the way to store them, and the index into them."""
        refuse_tracing(self._array.bound.name)
        head, *rest = index if isinstance(index, tuple) and index else (index,)
        ids, head = _ids_of(self._array, head)
        if ids is None:
            return *self._fetch_all(), index
        values = self._array.read(ids)
        return values, WriteBack(self._array, ids, values), (head, *rest)


def _ids_of(array: TableArray, index: Any) -> tuple[NDArray[np.int64] | None, Any]:
    """Distinct ids, or None for all, and the same index into their rows."""
    if isinstance(index, slice):
        chosen = range(array.rows or array.shape[0])[index]
        if len(chosen) == array.rows:
            return None, index
        array.check_fetch(len(chosen))
        return np.arange(chosen.start, chosen.stop, chosen.step), slice(None)
    mask = np.asarray(index[:1] if isinstance(index, list) else 0).dtype == bool
    if index is None or index is ... or mask or getattr(index, "dtype", 0) in (torch.bool, bool):
        return None, index
    given = integer_array(index, f"an index into {array.name}")
    if array.rows:
        given = np.where((-array.rows <= given) & (given < 0), given + array.rows, given)
    ids, places = np.unique(given, return_inverse=True)
    return ids, torch.from_numpy(places.reshape(given.shape)) if given.ndim else 0
