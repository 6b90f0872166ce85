"""The scales of FP8 tensors: one for the tensor, one for each row, or one for each block."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rowbank_proto.errors import InvalidInput

from .sources import SourceFile, entries_of
from .stored import StoredTensor, TensorIndex, read_json


def scale_names(name: str) -> list[str]:
    """What a tensor's scale may be called. Each of them multiplies, even `_scale_inv`."""
    short = [name.removesuffix("weight") + "scale"] if name.endswith(".weight") else []
    return [f"{name}_scale", f"{name}_scale_inv", *short]


def joined_name(piece: str) -> str:
    """`table.weight` for `table.shard_3.weight`, `table.weight.3` or `table.weight_3`."""
    parts = piece.split(".")
    for at in reversed(range(len(parts))):
        if re.search(r"\d", parts[at]):
            parts[at] = "weight" if parts[at].startswith("weight") else ""
            break
    return ".".join(filter(None, parts))


@dataclass(frozen=True)
class Scale:
    tensor: StoredTensor
    height: int  # The rows and the columns that share one of its values.
    width: int
    offset: int  # The rows of earlier pieces, if it covers those too.

    def widen(self, values: torch.Tensor, first: int) -> torch.Tensor:
        """These rows of the piece, from row `first` on, in FP32."""
        start = self.offset + first
        low, high = start // self.height, (start + len(values) - 1) // self.height + 1
        grid = self.tensor.read(low, high).reshape(high - low, -1)
        if grid.dtype == torch.uint8:  # Exponents, from before safetensors had a type for them.
            grid = grid.view(torch.float8_e8m0fnu)
        rows = torch.arange(start, start + len(values), device="cpu") // self.height - low
        factors = grid.float()[rows]
        if factors.shape[1] > 1:
            factors = factors.repeat_interleave(self.width, 1)[:, : values.shape[1]]
        return values.float().mul_(factors)


def scales_of(index: TensorIndex, pieces: Sequence[StoredTensor]) -> list[Scale | None]:
    """Each FP8 piece's own scale, or else the one that is named after the whole tensor."""
    scales: list[Scale | None] = []
    total, offset = sum(piece.shape[0] for piece in pieces), 0
    for piece in pieces:
        own = [name for name in scale_names(piece.name) if name in index]
        shared = [name for name in scale_names(joined_name(piece.name)) if name in index]
        if piece.dtype is None or piece.dtype.itemsize > 1 or not piece.shape[0]:
            scales.append(None)
        elif len(found := own or shared) != 1:
            raise InvalidInput(
                f"{piece} is FP8, so it needs exactly one of the scales {scale_names(piece.name)},"
                f" and {index.path} has {len(found)}. If its scale is in another file, give their"
                " folder as the source"
            )
        else:
            shape = (piece.shape[0] if own else total, piece.shape[1])
            scales.append(_scale(index, index[found[0]], shape, 0 if own else offset))
        offset += piece.shape[0]
    return scales


def _scale(index: TensorIndex, tensor: StoredTensor, shape: tuple[int, int], offset: int) -> Scale:
    grid, dtype = (*tensor.shape, 1, 1)[:2], tensor.dtype
    if dtype is None or not (dtype.is_floating_point or dtype == torch.uint8):
        raise InvalidInput(f"{tensor} is not of a floating-point type, so it cannot be a scale")
    if len(tensor.shape) <= 2 and grid in ((1, 1), (shape[0], 1)):
        return Scale(tensor, shape[0] // grid[0], shape[1], offset)
    if len(tensor.shape) == 2 and all(grid):
        stated = _stated_block(index)
        sides = [_sides(*axis) for axis in zip(shape, grid, stated)]
        if all(len(own) == 1 for own in sides):
            return Scale(tensor, sides[0].pop(), sides[1].pop(), offset)
    raise InvalidInput(
        f"{tensor} has the shape {list(tensor.shape)}, which does not tell what blocks of"
        f" {list(shape)} it scales; give their size as weight_block_size in the"
        " quantization_config of a config.json beside it"
    )


def _sides(length: int, blocks: int, stated: int | None) -> set[int]:
    """The likely sizes of that many blocks along an axis. The last block may be short."""
    if blocks == 1:
        return {length}
    if type(stated) is int and stated > 0 and -(-length // stated) == blocks:
        return {stated}
    even = {length // blocks} if length % blocks == 0 else set()
    return even | {1 << n for n in range(length.bit_length()) if -(-length >> n) == blocks}


def _stated_block(index: TensorIndex) -> Sequence[int | None]:
    if "config.json" in entries_of(index.folder):
        match read_json(SourceFile.at(index.folder / "config.json")):
            case {"quantization_config": {"weight_block_size": [height, width]}}:
                return height, width
    return None, None
