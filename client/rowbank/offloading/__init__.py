"""Swapping a model's own embedding modules for rowbank's."""

from .swap import offload

__all__ = ["offload"]
