"""`from_pretrained`: transformers loads the model without its tables, which are then streamed."""

import contextlib
import fnmatch
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
import transformers
from torch import nn
from transformers.integrations.accelerate import get_device

from rowbank_proto.errors import InvalidInput
from rowbank_proto.sizes import format_size

from ..checkpoint.files import as_folder
from ..checkpoint.remote import Url
from ..cluster.connecting import Cluster
from ..interchange.scales import scale_names
from ..offloading.finding import choose, find_uses
from ..offloading.initial import Blocks
from ..offloading.offload import offload_rows
from ..offloading.refusals import refusing
from ..parameters import table as tables
from ..tables.update_rules import Optimizer
from ..utils.checks import check_cluster
from .files import WeightFiles, hollow_copy
from .hiding import remote_weights, replaced
from .matching import StoredWeights

log = logging.getLogger("rowbank")

_ONE_AT_A_TIME = threading.RLock()  # A load replaces a method of every model's class.


def from_pretrained(
    cls: Any,
    path: str | os.PathLike[str],
    cluster: Cluster,
    *,
    optimizer: Optimizer | Literal["follow"] | None = None,
    fused: bool = True,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    if_exists: str | None = None,
    **options: Any,
) -> Any:
    """Like `rb.offload(cls.from_pretrained(path, **options), cluster, ...)`, in bounded memory.

    The chosen tables go from the safetensors files to the shards, and are never built here.
    `path` is a folder, a name on the hub or an fsspec URL. Call this on every rank.
    """
    if not (isinstance(cls, type) and hasattr(cls, "from_pretrained")):
        raise InvalidInput(
            f"cls must be a model's class, such as AutoModelForCausalLM, not {cls!r}"
        )
    check_cluster(cluster)
    source: Any = path
    if not isinstance(path, str) or "://" in path or path.startswith("file:"):
        source = as_folder(path)
    url = source / options.pop("subfolder", "") if isinstance(source, Url) else None

    def offload(model: nn.Module, rows: Mapping[nn.Module, Blocks]) -> None:
        offload_rows(model, cluster, rows, optimizer, fused, include, exclude, overrides, if_exists)

    loader = _DenseLoader(url, include, exclude, offload)
    with contextlib.ExitStack() as stack:
        local = stack.enter_context(hollow_copy(url)) if url else source
        with _ONE_AT_A_TIME, loader.installed():
            result = cls.from_pretrained(os.fspath(local), **options)
    model = result[0] if isinstance(result, tuple) else result  # With `output_loading_info`.
    if model is not loader.model:
        raise InvalidInput(
            f"{cls.__name__} does not load {source} as transformers' models do; load it with its"
            " own from_pretrained, and then call rb.offload"
        )
    if url:
        model.name_or_path = model.config.name_or_path = str(url)
    return result


class _DenseLoader:
    """Joins the two steps of `from_pretrained` that fill a model on the meta device."""

    def __init__(self, url: Url | None, include: Any, exclude: Any, offload: Any) -> None:
        self._url, self._include, self._exclude, self._offload = url, include, exclude, offload
        self.model: Any = None
        self._rows: dict[nn.Module, Blocks] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            _first_call("_load_pretrained_model", self._load),
            _first_call("_finalize_model_loading", self._finish),
        ):
            yield

    def _finish(self, own: Any, model: Any, config: Any, info: Any) -> Any:
        """Offload once nothing more is initialised, and before the model's device is asked for."""
        info = own(model, config, info)
        self._offload(model, self._rows)
        for key, weight in remote_weights(model).items():
            device = get_device(config.device_map, key, valid_torch_device=True)
            if torch.device(device) != weight.device:
                model.get_submodule(key.rpartition(".")[0]).to(device)
        return info

    def _load(self, own: Any, model: Any, state: Any, files: Sequence[str], config: Any) -> Any:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise InvalidInput(
                f"the weights of {model.name_or_path} are not in safetensors files, so they cannot"
                " be streamed; load the model with transformers, and then call rb.offload"
            )
        self.model, index = model, WeightFiles(files, self._url)
        _widen_embeddings(model, self._include, self._exclude, config.dtype)
        stored = StoredWeights(model, index, config.weight_mapping or [])
        weights: dict[str, nn.Parameter] = {}
        for use in choose(find_uses(model), self._include, self._exclude):
            keys = _tied_keys(model, [f"{alias}.weight" for alias in use.aliases])
            weight = weights.get(keys[0], use.holder.weight)
            for pattern, dtype in (config.dtype_plan or {}).items():
                if fnmatch.fnmatchcase(keys[0], f"*{pattern}*"):
                    weight.data = weight.data.to(dtype)
            weights |= dict.fromkeys(keys, weight)
            with refusing(use.name):
                _check_heads(model, keys, weight)
                rows = stored.rows(keys, weight.shape)
            if rows is None:
                log.warning("table %r is not in %s, so it is newly drawn", use.name, index.path)
            else:
                self._rows[use.holder] = functools.partial(rows.blocks, weight.dtype)
        if self._url:
            index.download(but={name for key in weights for name in stored.names.get(key, ())})
        # transformers reads no tensor for which the model has no place.
        _assign(model, dict.fromkeys(weights))
        info, *rest = own(model, state, files, config)
        _assign(model, weights)
        base = f"{model.base_model_prefix}."
        for key in weights:
            for name in (key, key.removeprefix(base), base + key):
                info.unexpected_keys -= {name, *scale_names(name)}
        return info, *rest


def _first_call(name: str, ours: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Take this thread's next call of a static method of models. Later ones load an adapter."""
    own, waiting = getattr(transformers.PreTrainedModel, name), {threading.get_ident(): ours}

    def method(*args: Any, **options: Any) -> Any:
        taker = waiting.pop(threading.get_ident(), None)
        return taker(own, *args, **options) if taker else own(*args, **options)

    return replaced(transformers.PreTrainedModel, name, staticmethod(method))


def _assign(model: nn.Module, weights: Mapping[str, nn.Parameter | None]) -> None:
    for key, weight in weights.items():
        path, _, name = key.rpartition(".")
        model.get_submodule(path).register_parameter(name, weight)


def _widen_embeddings(model: nn.Module, include: Any, exclude: Any, dtype: Any) -> None:
    """An FP8 embedding scales the rows that it looks up. Those on the shards are scaled already."""
    for use in choose(find_uses(model), include, exclude):
        if use.holder.weight.dtype.itemsize == 1:
            shape, padding = use.holder.weight.shape, use.holder.padding_idx
            plain = nn.Embedding(shape[0], shape[1], padding, device="meta", dtype=dtype)
            for alias in use.aliases:
                model.set_submodule(alias, plain)


def _tied_keys(model: Any, keys: list[str]) -> list[str]:
    """These keys and those that transformers would tie to them, the source of the ties first."""
    tied = model.all_tied_weights_keys
    sources = [tied.get(key, key) for key in keys]
    targets = [target for target, source in tied.items() if source in sources]
    return list(dict.fromkeys([*sources, *keys, *targets]))


def _check_heads(model: nn.Module, keys: list[str], weight: nn.Parameter) -> None:
    for path in (key.rpartition(".")[0] for key in keys):
        is_lookup = isinstance(model.get_submodule(path), nn.Embedding | nn.EmbeddingBag)
        if not is_lookup and 4 * weight.numel() > tables.MAX_WHOLE_BYTES:
            raise InvalidInput(
                f"{path!r} is tied to it, and would fetch all {format_size(4 * weight.numel())} at"
                f" each step, where the limit is {format_size(tables.MAX_WHOLE_BYTES)}"
            )
