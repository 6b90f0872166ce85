"""Models of transformers with tables of any size: loading them, training them and saving them."""

from .adapters import get_peft_model
from .callback import CheckpointTables
from .loading import from_pretrained
from .saving import save_pretrained

__all__ = ["CheckpointTables", "from_pretrained", "get_peft_model", "save_pretrained"]
