"""`state_dict`, for models and optimizers whose tables are on the shards."""

from .dense import dense_state_dict, load_dense_state_dict

__all__ = ["dense_state_dict", "load_dense_state_dict"]
