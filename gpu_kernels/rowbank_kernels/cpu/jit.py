"""How functions become machine code.

Compiled functions release the GIL and allocate nothing: callers pass every buffer, which spares
Numba its reference counting. `fastmath` stays off, since it would compile NaN checks away.
"""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_type_hints

import numba
import numpy as np
from numba.core.registry import cpu_target
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}


def reads(dtype: Any) -> Any:
    """The Numba type of a flat array that a kernel only reads."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), 1, "C", readonly=True)


def writes(dtype: Any) -> Any:
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), 1, "C")


U16 = Annotated[NDArray[np.uint16], reads(np.uint16)]
I32 = Annotated[NDArray[np.int32], reads(np.int32)]
U32 = Annotated[NDArray[np.uint32], reads(np.uint32)]
I64 = Annotated[NDArray[np.int64], reads(np.int64)]
F32 = Annotated[NDArray[np.float32], reads(np.float32)]
OutU16 = Annotated[NDArray[np.uint16], writes(np.uint16)]
OutI32 = Annotated[NDArray[np.int32], writes(np.int32)]
OutU32 = Annotated[NDArray[np.uint32], writes(np.uint32)]
OutI64 = Annotated[NDArray[np.int64], writes(np.int64)]
OutF32 = Annotated[NDArray[np.float32], writes(np.float32)]


def kernel(function: Function) -> Function:
    """Compile now, for exactly the annotated types, so that no call ever waits for a compiler."""
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    signature = tuple(_SCALARS.get(hint) or hint.__metadata__[0] for hint in hints.values())
    folders = Path(function.__code__.co_filename).parents
    cache = _cache_directory(folders[0], folders[max(function.__module__.count(".") - 1, 0)])
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, cache or ""
    try:
        return cast(Function, numba.njit(signature, cache=bool(cache), **_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = theirs


def variant(function: Function, *constants: int) -> Function:
    """Compile a closure over `constants` as `kernel` does.

    Each gets cache files of its own: processes that add to one index at once can mix up its code.
    """
    function.__qualname__ = "_".join([function.__name__, *map(str, constants)])
    return kernel(function)


def inline(function: Function) -> Function:
    """Mark a function to be compiled into the kernels that call it."""
    options = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, numba.njit(**options)(function))


def target() -> tuple[str, str, str]:
    """What Numba compiles for: LLVM's triple, the processor's name, and its list of features."""
    return cpu_target.target_context.codegen().magic_tuple()


def _sources(package: Path, top: Path) -> list[Path]:
    """The files that the kernels of a package, inside the `top` one, may take code from."""
    here, others = Path(__file__).parent, top.rglob("*.py") if top != package else ()
    compiled = [path for path in others if b".jit import" in path.read_bytes()]
    return sorted({*here.glob("*.py"), *here.parent.glob("*.py"), *package.glob("*.py"), *compiled})


@functools.cache
def _cache_directory(package: Path, top: Path) -> str | None:
    """A directory named after the source and the processor, or None if none can be written.

    Numba's own key misses edits to other files and ignores the bounds-check setting. It does tell
    processors apart, but in one index, which machines that share a directory could mix up.
    """
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.BOUNDSCHECK} {target()}".encode())
    for path in _sources(package, top):
        digest.update(path.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(numba.config.CACHE_DIR or Path(home, "rowbank"))
    directory = root / digest.hexdigest()[:16]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return None
    return str(directory)
