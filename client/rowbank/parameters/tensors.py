"""Tensors that stand for a table, its gradient or its optimizer state, and have no values here.

An operation on one fetches the real values, runs, and stores them again if it changed them. Where
torch would return a view, the result is lazy too: it remembers how to get from those values to the
view, and does so anew each time it is used. So no view is ever stale, and no write is lost.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from rowbank_proto.errors import InvalidInput

from ..utils.checks import integer_array
from ..utils.torch_private import (
    TENSOR_MEMORY,
    TENSOR_METADATA,
    is_mutating,
    native,
    not_compiled,
    tensor_without_storage,
    torch_caller,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
    version_of,
)
from ..utils.tracing import refuse_tracing
from .arrays import Ids, state_shapes
from .fills import distribution_of
from .sources import Filled, TableRows, state_row
from .table import MAX_WHOLE_BYTES, RemoteTable, Stepper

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
_ROW_VIEWS = {"__getitem__", "narrow", "split", "split_with_sizes", "chunk", "tensor_split"}
_FILLS = {"uniform_", "normal_", "fill_", "zero_", "constant_", "kaiming_uniform_"}
_RESHAPES = {"t_", "transpose_", "swapdims_", "swapaxes_", "squeeze_", "unsqueeze_", "as_strided_"}
_NEED_A_COPY = {*_RESHAPES, "resize_", "resize_as_", "register_hook", "retain_grad"}
_KEEP_CONSTANT = {"mean", "view", "reshape", "clone", "narrow", "__getitem__"}
FUNCTION = "be the input of an autograd.Function"
AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
_PRINTED_VALUES = 1 << 16  # A larger part of a table is described, and not fetched.
_CHECKPOINT_VALUES = 16 << 20  # In one piece of torch.distributed.checkpoint's.


class Recipe(NamedTuple):
    """How to make a lazy tensor's values."""

    source: Any  # TableRows, or anything else with a `table`, `fetch` and `store`.
    view: Callable[[torch.Tensor], torch.Tensor] | None = None
    tracked: bool = False  # Gradients flow through it to the table.

    def then(self, view: Callable[[torch.Tensor], torch.Tensor]) -> "Recipe":
        first, tracked = self.view, self.tracked and torch.is_grad_enabled()
        return Recipe(self.source, (lambda values: view(first(values))) if first else view, tracked)

    def __deepcopy__(self, memo: Any) -> None:
        """`async_save` copies a tensor's attributes to a plain one, which has the values."""

    @property
    def rows(self) -> TableRows | None:
        """Its source, if it is simply all of a table's rows or a range of them."""
        is_plain = self.view is None and isinstance(self.source, TableRows)
        is_plain = is_plain and not self.source.former
        return self.source if is_plain and isinstance(self.source.ids, range | None) else None


def name_of(func: Any) -> str:
    """The name of a function that reached `__torch_function__`, or of the property that it is."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def is_metadata(func: Any, name: str) -> bool:
    is_property = getattr(func, "__name__", "") in ("__get__", "__set__")
    return name in _METADATA or (is_property and name not in _COMPUTED)


def refuse_use(table: RemoteTable, use: str, *_: Any) -> NoReturn:
    raise InvalidInput(
        f"table {table.name!r} and its views cannot {use}; work on a clone(), or keep the table"
        " local with exclude="
    )


class RemoteTensor(torch.Tensor):
    """What a remote parameter, its views, its gradient and its state have in common."""

    _recipe: Recipe

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.detach().copy_(values)

    def set_(self, source: torch.Tensor) -> Any:  # type: ignore[override]
        """torch's own passes over `__torch_function__`."""
        self.data = source
        return self

    def full_tensor(self) -> torch.Tensor:
        """All its values, in a plain tensor."""
        return self.detach().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        source, view, _ = self._recipe
        is_part = view is not None or getattr(source, "ids", None) is not None
        if is_part and self.numel() <= _PRINTED_VALUES:
            return repr(self.full_tensor())
        shape = " x ".join(map(str, [len(self) or "open ids", *self.shape[1:]]))
        return (
            f"<rowbank {type(self).__name__} of table {source.table.name!r}: {shape}, {self.dtype}>"
        )

    def __format__(self, spec: str) -> str:
        return format(self.item() if self.dim() == 0 else repr(self), spec)

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        value = constant_of(self)
        return self.detach().clone() if value is None else value.clone().expand(self.shape)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    # torch.distributed.checkpoint calls these three, and so saves a table piece by piece.

    def __create_write_items__(self, fqn: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        kind, properties = planner.WriteItemType.SHARD, metadata.TensorProperties(self.dtype)
        if not len(self):  # It has open ids.
            self._recipe.source.table.check_whole()
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, piece.offsets),
                kind,
                tensor_data=planner.TensorWriteData(piece, properties, self.shape),
            )
            for piece in self._pieces()
        ]

    def __create_chunk_list__(self) -> list[Any]:
        """Only loading calls this. An optimizer's first state must then become the shards'."""
        source = self._recipe.source
        if constant_of(self) is not None and isinstance(source.optimizer, torch.optim.Optimizer):
            if source.table.stepper is not Stepper.TORCH_OPTIMIZER:
                return []  # That optimizer leaves the table alone.
            source.table.parameter.share_state(source.optimizer, self)
        return self._pieces()

    def _pieces(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        step, (rows, *rest) = self._piece_rows(), self.shape
        return [
            ChunkStorageMetadata(
                torch.Size([start, *[0] * len(rest)]), torch.Size([min(step, rows - start), *rest])
            )
            for start in range(0, rows, step)
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self.detach()[index.offset[0] : index.offset[0] + self._piece_rows()]

    def _piece_rows(self) -> int:
        return _CHECKPOINT_VALUES // self._recipe.source.table.dim

    def _detached(self) -> "RemoteTensor":
        return LazyView(self._recipe._replace(tracked=False), self)


class LazyView(RemoteTensor):
    """Any such tensor but the parameter itself."""

    def __new__(cls, recipe: Recipe, like: "torch.Tensor | Form") -> Any:
        with torch.inference_mode(False):
            view = tensor_without_storage(
                cls,
                like.shape,
                like.stride(),
                dtype=like.dtype,
                device=like.device,
                requires_grad=recipe.tracked and recipe.source.table.parameter.requires_grad,
            )
            with native():  # Only code that passes over `__torch_function__` reaches this leaf.
                if view.requires_grad:
                    view.register_hook(functools.partial(refuse_use, recipe.source.table, FUNCTION))
        view._recipe = recipe
        return view

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = name_of(func), args[0] if args else None
        setting = name == "requires_grad_" or (name, func.__name__) == ("requires_grad", "__set__")
        if setting and isinstance(first, LazyView):
            if (args[1] if len(args) > 1 else True) and not first._recipe.tracked:
                refuse_use(first._recipe.source.table, "become a new leaf")
            first._recipe = first._recipe._replace(
                tracked=first._recipe.tracked and args[1:] != (False,)
            )
        if name == "grad" and isinstance(first, LazyView) and first._recipe.tracked:
            # torch 2.10 does not show a subclass the `inputs` of `backward`.
            refuse_use(first._recipe.source.table, "have a grad, but for the weight itself")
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


def state_views(table: RemoteTable, token: object = None) -> dict[str, LazyView]:
    """Each kind of the table's optimizer state, under the name that torch uses."""
    one = torch.empty((), device="cpu")
    return {
        name: LazyView(
            Recipe(TableRows(table, None, name, (), token)),
            _like(one, (table.shape[0], *state_row(table, shape))),
        )
        for name, shape in state_shapes(table.stored()).items()
    }


def source_of(value: Any) -> Any:
    """What a lazy tensor stands for, unless it is a view of that. None for anything else."""
    is_whole = isinstance(value, RemoteTensor) and value._recipe.view is None
    return value._recipe.source if is_whole else None


def constant_of(value: Any) -> torch.Tensor | None:
    """The one number that a lazy tensor is filled with, if it is known to be."""
    source = source_of(value)
    return source.value if isinstance(source, Filled) and source.changed is None else None


def plain_outputs(args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments for one of `AUTOGRAD`, in which only parameters among the inputs are lazy."""
    for own in tree_flatten((args[1:], kwargs))[0]:
        if isinstance(own, LazyView):
            refuse_use(own._recipe.source.table, "be given to autograd, but for the weight itself")
    return tree_map_only(RemoteTensor, torch.clone, args[0]), *args[1:]


class Form(NamedTuple):
    """What a lazy tensor takes from the tensor that it is to be like."""

    shape: Any
    dtype: torch.dtype
    device: torch.device

    def stride(self) -> tuple[int, ...]:
        return torch.empty(self.shape, device="meta").stride()


def _like(tensor: torch.Tensor, shape: Any) -> Any:
    return Form(shape, tensor.dtype, tensor.device)


def _filled(like: Any, value: torch.Tensor, shape: torch.Size, optimizer: Any = None) -> LazyView:
    """`like` is the source of the tensor that it is made from."""
    source = Filled(like.table, value, shape, optimizer or getattr(like, "optimizer", None))
    return LazyView(Recipe(source), _like(value, shape))


def operate(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a torch function that has lazy arguments, fetching as little as it can."""
    first = args[0] if args else kwargs.get("tensor")  # nn.init gives it by name.
    if func in AUTOGRAD:
        return func(*plain_outputs(args, kwargs), **kwargs)
    if name == "detach":
        return args[0]._detached()
    if name in _CONVERSIONS:  # Only the first argument's values matter, and only if it changes.
        probes = tree_map_only(RemoteTensor, lambda own: own.new_empty(0), (args, kwargs))
        if not isinstance(first, RemoteTensor):
            return func(first, *probes[0][1:], **probes[1])
        converted = func(*probes[0], **probes[1])
        if converted is probes[0][0] and (name != "contiguous" or first.is_contiguous()):
            return first
        if (moved := _moved_state(first, converted)) is not None:
            return moved
        args, kwargs = (first, *probes[0][1:]), probes[1]
    if isinstance(first, RemoteTensor):
        refuse_tracing((table := first._recipe.source.table).name)
        if name in _NEED_A_COPY:
            refuse_use(table, f"take {name}")
        if name in _LIKES:
            return _new_like(func, first, args[1:], kwargs)
        value = constant_of(first)
        if value is not None and name == "untyped_storage" and "_pinned" not in vars(first):
            return value.untyped_storage()  # As that of an expanded tensor.
        if value is not None and name in _KEEP_CONSTANT:
            shape = func(torch.empty(first.shape, device="meta"), *args[1:], **kwargs).shape
            if shape == first.shape and name not in ("mean", "clone"):
                return first  # A write to the view must reach it.
            if name == "mean" or shape.numel() == first.numel():
                return _filled(first._recipe.source, value, shape)
            if 4 * first.numel() > MAX_WHOLE_BYTES:  # It is never changed, so a copy stays true.
                return value.clone().expand(shape)
        if first._recipe.rows and (result := _on_rows(func, name, first, args, kwargs)) is not None:
            return result[0]
    return _on_values(func, name, args, kwargs)


def _moved_state(tensor: RemoteTensor, like: torch.Tensor) -> LazyView | None:
    """Optimizer state stays lazy on any device, and in any type."""
    source = source_of(tensor)
    if (value := constant_of(tensor)) is not None:
        return _filled(source, value.to(like), tensor.shape)
    if isinstance(source, TableRows) and source.state:
        moved = source._replace(form=(like.device, like.dtype))
        return LazyView(Recipe(moved), _like(like, tensor.shape))
    return None


def _new_like(func: Any, tensor: RemoteTensor, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    table = tensor._recipe.source.table
    if func.__name__.startswith("rand"):
        table.check_whole(tensor.numel() // table.dim)
    elif (frame := torch_caller({"__init__"})) or 4 * tensor.numel() > MAX_WHOLE_BYTES:
        value, maker = (
            func(tensor.new_empty(()), *args, **kwargs),
            frame and frame.f_locals.get("self"),
        )
        return _filled(tensor._recipe.source, value, tensor.shape, maker)
    return func(tensor.new_empty(tensor.shape), *args, **kwargs)


def _on_rows(
    func: Any, name: str, tensor: RemoteTensor, args: Any, kwargs: Any
) -> tuple[Any] | None:
    """The operations on a range of rows that need only some of them, or none. None for others."""
    rows: Any = tensor._recipe.rows
    table, is_table = rows.table, rows.ids is None and not rows.state

    def view_of(ids: Ids) -> LazyView:
        recipe = tensor._recipe._replace(source=rows._replace(ids=ids))
        recipe = recipe._replace(tracked=recipe.tracked and torch.is_grad_enabled())
        return LazyView(recipe, _like(tensor, (len(ids), *tensor.shape[1:])))

    def on(stand_in: torch.Tensor) -> Any:
        own_args, own_kwargs = tree_map_only(RemoteTensor, lambda _: stand_in, (args, kwargs))
        return func(*own_args, **own_kwargs)

    is_seeded = kwargs.get("generator") and 0 < 4 * tensor.numel() <= MAX_WHOLE_BYTES
    if name in _FILLS and is_table and not is_seeded and (init := distribution_of(on, tensor)):
        return (tensor,) if table.initialise(init) else None
    if name == "copy_" and isinstance(other := args[1] if len(args) > 1 else None, torch.Tensor):
        if is_table and (value := constant_of(other)) is not None:
            return (tensor.fill_(value.item()),)
        if not are_same(other, tensor):
            table.write(
                rows.ids,
                other if other.shape == tensor.shape else other.expand(tensor.shape),
                rows.state,
            )
        return (tensor,)
    # A table with open ids has no length, and can be sliced anywhere.
    every = range(len(tensor) or 2**58 // table.dim) if rows.ids is None else rows.ids
    is_view = name in _ROW_VIEWS and (name != "__getitem__" or isinstance(args[1], slice))
    if is_view and (spans := _row_spans(on, len(every), tensor)) is not None:
        views = [view_of(every[span]) for span in spans]
        return (views[0] if name in ("__getitem__", "narrow") else tuple(views),)
    if name == "index_select" and not kwargs and args[1] == 0:
        func, name, args = torch.Tensor.__getitem__, "__getitem__", (tensor, args[2])
    if name not in ("__getitem__", "__setitem__"):
        return None
    head, *rest = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
    ids, place = _select(
        table, every, head, is_open=rows.ids is None and not table.bound.spec.num_embeddings
    )
    if ids is None:
        return None
    return (_on_values(func, name, (view_of(ids), (place, *rest), *args[2:]), {}),)


def are_same(given: Any, tensor: RemoteTensor) -> bool:
    """Whether both stand for the same range of one table's weights or state."""
    one, other = isinstance(given, RemoteTensor) and given._recipe.rows, tensor._recipe.rows
    return bool(one and other and one.table.bound is other.table.bound and one[1:3] == other[1:3])


def _row_spans(
    view: Callable[[torch.Tensor], Any], rows: int, like: torch.Tensor
) -> list[slice] | None:
    """The rows of each view that this makes of a tensor, if they all have whole rows."""
    whole = torch.empty(rows, *like.shape[1:], dtype=torch.uint8, device="meta")
    parts, width = tree_flatten(view(whole))[0], whole.stride(0)
    if any(part.shape[1:] != whole.shape[1:] or part.dim() != whole.dim() for part in parts):
        return None
    edges = ((part.storage_offset() // width, part.stride(0) // width, len(part)) for part in parts)
    return [slice(start, start + step * count, step) for start, step, count in edges]


def _select(table: RemoteTable, every: range, index: Any, is_open: bool) -> tuple[Ids | None, Any]:
    """The distinct ids that an index touches, or None for all, and that index into their rows."""
    if isinstance(index, slice):
        return (None, index) if every[index].step < 0 else (every[index], slice(None))
    if index is None or index is ...:
        return None, index
    mask = index if isinstance(index, torch.Tensor) else np.asarray(index)
    if mask.dtype in (torch.bool, torch.uint8, np.bool_):
        chosen = torch.as_tensor(mask, device="cpu").nonzero()[:, :1].view(-1)
        return (
            _select(table, every, chosen, False) if mask.shape == (len(every),) else (None, index)
        )
    given = integer_array(index, f"an index into table {table.name!r}")
    if not is_open:
        if (outside := given[(given < -len(every)) | (given >= len(every))]).size:
            raise InvalidInput(
                f"id {outside[0]} is outside these {len(every)} rows of table {table.name!r}"
            )
        given = every.start + every.step * np.where(given < 0, given + len(every), given)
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
        if (cast := source.table.compute_dtype) and any(_has_type(leaf, cast) for leaf in leaves):
            values = values.to(cast)  # FSDP2 has cast the model's other parameters.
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
            elif _is_view_of(one, fetched[at][0]):
                others = [*leaves[:at], None, *leaves[at + 1 :]]
                results[place] = LazyView(
                    tensor._recipe.then(_viewer(call, others, at, place)), one
                )
            else:
                continue
            break
    return tree_unflatten(results, shape)


def _has_type(value: Any, dtype: torch.dtype) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.dtype == dtype


def _is_view_of(result: torch.Tensor, values: torch.Tensor) -> bool:
    return result.layout == torch.strided and result.untyped_storage() is values.untyped_storage()


def _viewer(call: Any, others: list[Any], at: int, place: int) -> Callable[[torch.Tensor], Any]:
    """Repeats a call with new values as its argument `at`, and picks its result `place`."""
    return lambda values: tree_flatten(call([*others[:at], values, *others[at + 1 :]]))[0][place]
