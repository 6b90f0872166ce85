"""Tensors whose values stay on the shards until an operation needs them."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only

from rowbank_proto.errors import Error, InvalidInput
from rowbank_proto.sizes import format_size

from ..checks import integer_array
from .table_array import TableArray

MAX_PICKLED_BYTES = 1 << 30  # The limit for one tensor.

_SIZES = {"shape", "size", "numel", "nelement", "nbytes", "__len__"}
_PROPERTIES = {
    *("dtype", "device", "layout", "names", "ndim", "dim", "ndimension", "get_device"),
    *("element_size", "itemsize", "requires_grad", "grad", "grad_fn", "_version", "_base"),
    *("is_leaf", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized"),
    *("is_floating_point", "is_complex", "is_contiguous", "__hash__", "__dir__"),
}
_MEMORY = {"data_ptr", "untyped_storage", "storage", "_typed_storage", "share_memory_"}

Store = Callable[[], None]


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def _run(func: Any, args: Any, kwargs: Any, fetch: Callable[[Any], Any], kind: type) -> Any:
    """Call `func` on real tensors, and store those that it changes.

    `fetch` turns an argument of the given kind into a real tensor and the way to store that.
    """
    fetched: dict[int, tuple[Any, torch.Tensor, int, Store]] = {}

    def unwrap(argument: Any) -> torch.Tensor:
        if id(argument) not in fetched:
            with torch.inference_mode(False):  # Inference tensors do not count their changes.
                values, store = fetch(argument)
            fetched[id(argument)] = (argument, values, values._version, store)
        return fetched[id(argument)][1]

    args, kwargs = tree_map_only(kind, unwrap, (args, kwargs or {}))
    result = func(*args, **kwargs)
    for argument, values, version, store in fetched.values():
        if values._version != version:
            store()
            if result is values:
                return argument
        elif result is not values:
            result = tree_map_only(torch.Tensor, functools.partial(_tie, values, store), result)
    return result


def _tie(values: torch.Tensor, store: Store, result: torch.Tensor) -> torch.Tensor:
    """Where torch gives a view, writing to it must reach the table."""
    if type(result) is not torch.Tensor or not torch._C._is_alias_of(result, values):  # type: ignore[attr-defined]
        return result
    fetched_rows = result.as_subclass(_FetchedRows)
    fetched_rows._store = store
    return fetched_rows


class _FetchedRows(torch.Tensor):
    """Rows that have been fetched, and are written back after a change in place."""

    _store: Store

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(func, args, kwargs, lambda rows: (rows._plain(), rows._store), _FetchedRows)

    def _plain(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._plain().clone()


class TableView(torch.Tensor):
    """A table's weights or state. Indexing fetches only the rows named; copy_ writes."""

    _array: TableArray
    _guarded: bool

    def __new__(cls, array: TableArray, guarded: bool = False) -> "TableView":
        """A `guarded` view stands for a parameter, so it must not lose a gradient in silence."""
        shape = (array.rows * array.is_dense, *array.row_shape)
        host = torch.device("cpu")
        view = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=array.dtype, device=host)
        view._array, view._guarded = array, guarded
        return view

    def __init__(self, array: TableArray, guarded: bool = False) -> None:
        super().__init__()

    def full_tensor(self) -> torch.Tensor:
        """All the rows, as a plain tensor on the host."""
        return self._array.read_all()

    def detach(self) -> "TableView":
        return TableView(self._array)

    @property
    def data(self) -> "TableView":
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.copy_(values)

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

    def __getitem__(self, index: Any) -> torch.Tensor:
        with torch.inference_mode(False):
            values, store, index = self._select(index)
        if self._guarded and torch.is_grad_enabled():
            values.requires_grad_().register_hook(self._refuse_gradient)
            return values[index]
        return _tie(values, store, values[index])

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
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        if args and isinstance(view := args[0], TableView):
            if name == "requires_grad_" or (name, func.__name__) == ("requires_grad", "__set__"):
                raise InvalidInput(
                    f"{view._array.name} cannot be a parameter: pass frozen=True to stop a table's"
                    " updates, or use full_tensor() for a copy"
                )
            if name in _MEMORY:
                raise InvalidInput(f"{view._array.name} cannot give {name}(); use full_tensor()")
            if name == "detach":
                return view.detach()
            if name in _SIZES:
                _ = view._array.shape
            if name in _SIZES or name in _PROPERTIES:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs or {})
        # A change to the view itself, as by torch.nn.init, loses no gradient.
        changed = args[0] if args else (kwargs or {}).get("tensor")
        exempt = changed if name.endswith("_") and not name.endswith("__") else None

        def fetch(view: TableView) -> tuple[torch.Tensor, Store]:
            if view._guarded and training and view is not exempt:
                view._refuse_gradient()
            return view._fetch_all()

        training = torch.is_grad_enabled()
        return _run(func, args, kwargs, fetch, TableView)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached by operations that pass over `__torch_function__`, such as `torch.tensor`."""
        if func._schema.is_mutable and isinstance(args[0], TableView):
            raise InvalidInput(f"{func} cannot write to {args[0]._array.name}; use copy_")
        args, kwargs = tree_map_only(TableView, TableView.full_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _refuse_gradient(self, *_: Any) -> NoReturn:
        raise InvalidInput(
            f"no gradient can reach {self._array.name} through .weight; call the module to train"
            " it, or read .weight under torch.no_grad()"
        )

    def _copy(self) -> torch.Tensor:
        if self.nbytes > MAX_PICKLED_BYTES:
            raise Error(
                f"{self._array.name} would take {format_size(self.nbytes)}, and torch.save and"
                f" deepcopy take up to {format_size(MAX_PICKLED_BYTES)} a tensor. Use cluster.save,"
                " with rb.dense_state_dict(model) as its extra"
            )
        return self.full_tensor()

    def _fetch_all(self) -> tuple[torch.Tensor, Store]:
        values = self.full_tensor()
        return values, functools.partial(self._array.write_all, values)

    def _select(self, index: Any) -> tuple[torch.Tensor, Store, Any]:
        """The rows that an index touches, the way to store them, and the index into them."""
        head, *rest = index if isinstance(index, tuple) and index else (index,)
        ids, head = _ids_of(self._array, head)
        if ids is None:
            return *self._fetch_all(), index
        values = self._array.read(ids)
        return values, functools.partial(self._array.write, ids, values), (head, *rest)


def _ids_of(array: TableArray, index: Any) -> tuple[NDArray[np.int64] | None, Any]:
    """Distinct ids, or None for all, and the same index into their rows."""
    if isinstance(index, slice):
        chosen = range(array.rows or array.shape[0])[index]
        if len(chosen) == array.rows:
            return None, index
        return np.arange(chosen.start, chosen.stop, chosen.step), slice(None)
    mask = np.asarray(index[:1] if isinstance(index, list) else 0).dtype == bool
    if index is None or index is ... or mask or getattr(index, "dtype", 0) in (torch.bool, bool):
        return None, index
    given = integer_array(index, f"an index into {array.name}")
    if array.rows:
        given = np.where((-array.rows <= given) & (given < 0), given + array.rows, given)
    ids, places = np.unique(given, return_inverse=True)
    return ids, torch.from_numpy(places.reshape(given.shape)) if given.ndim else 0
