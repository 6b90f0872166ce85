"""Refusing to be traced, since a traced graph cannot hold a call to the shards."""

from typing import NoReturn

import torch

from rowbank_proto.errors import InvalidInput

from .torch_private import in_func_transform, is_fx_or_fake


def is_tracing() -> bool:
    """Whether `refuse_tracing` would raise."""
    return in_func_transform() or _tracer() is not None


def refuse_tracing(table_name: str) -> None:
    """Raise under jit.trace, torch.export, torch.fx, torch.func, ONNX export and CUDA graphs.

    Call it from code that torch.compile leaves alone, before the ids are looked at.
    """
    if in_func_transform():
        raise InvalidInput(
            f"table {table_name!r} cannot be used inside a torch.func transform; look the rows up"
            " outside it and pass them in, or transform rb.localize(model)"
        )
    if tool := _tracer():
        refuse_export(table_name, tool)


def _tracer() -> str | None:
    if torch.jit.is_tracing():
        return "torch.jit.trace or ONNX export"
    if torch.compiler.is_exporting():
        return "torch.export or ONNX export"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "the capture of a CUDA graph"
    if is_fx_or_fake():
        return "torch.fx or fake tensors"
    return None


def refuse_export(table_name: str, tool: str) -> NoReturn:
    raise InvalidInput(
        f"table {table_name!r} is on the shards, so a model that uses it cannot go through {tool}."
        " Export rb.localize(model), or only the dense part. torch.compile works, without"
        " fullgraph=True"
    )
