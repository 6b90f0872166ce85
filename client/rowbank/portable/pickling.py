"""Pickles that carry this package's source, so that they load where rowbank is not installed."""

import functools
import hashlib
import sys
from pathlib import Path
from typing import Any

from torch import nn

# Each imports only those before it.
_FILES = ("pickling", "outputs", "initial", "rows", "embeddings", "collections")

_LOADER = """
import linecache, sys, types
if package not in sys.modules:
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].sources = sources
    for name, source in sources.items():
        module = sys.modules[f"{package}.{name}"] = types.ModuleType(f"{package}.{name}")
        module.__package__, module.__file__ = package, f"{package}/{name}.py"
        linecache.cache[module.__file__] = (0, None, source.splitlines(True), module.__file__)
        exec(compile(source, module.__file__, "exec"), vars(module))
kind = getattr(sys.modules[f"{package}.{file}"], kind)
"""
_MAKE = "exec(loader, scope) or scope['kind'].__new__(scope['kind'])"


@functools.cache
def _package() -> dict[str, Any]:
    """The sources, and a name for them that no other release's sources have."""
    sources = getattr(sys.modules[str(__package__)], "sources", None)
    sources = sources or {
        name: Path(__file__).with_name(f"{name}.py").read_text("utf-8") for name in _FILES
    }
    digest = hashlib.sha256(repr(sources).encode()).hexdigest()[:12]
    return {"package": f"localized_{digest}", "sources": sources}


class Portable(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> Any:
        place = {"file": type(self).__module__.rpartition(".")[2], "kind": type(self).__name__}
        return eval, (_MAKE, {"loader": _LOADER, "scope": _package() | place}), self.__getstate__()
