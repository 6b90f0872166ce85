"""The optimizer that `apply_optimizer_in_backward` marked a weight with, as one of rowbank's."""

import logging
from typing import Any

import torch

from rowbank_proto.errors import InvalidInput

from ..tables import update_rules as rules
from ..utils.torch_private import marked_instances, optimizer_marks

log = logging.getLogger("rowbank")

_KINDS: dict[str, type[rules.Optimizer]] = {
    "torch.SGD": rules.SGD,
    "torch.Adagrad": rules.Adagrad,
    "torch.Adam": rules.Adam,
    "torch.AdamW": rules.Adam,
    "torch.SparseAdam": rules.Adam,
    "torchrec.SGD": rules.SGD,
    "torchrec.Adagrad": rules.Adagrad,
    "torchrec.RowWiseAdagrad": rules.RowWiseAdagrad,
    "torchrec.Adam": rules.Adam,
    "torchrec.PartialRowWiseAdam": rules.PartialRowWiseAdam,
    "torchrec.LAMB": rules.LAMB,
    "torchrec.PartialRowWiseLAMB": rules.PartialRowWiseLAMB,
    "torchrec.LarsSGD": rules.LARS,
}
# These choose an implementation, not a formula.
_IMMATERIAL = ("foreach", "fused", "capturable", "stochastic_rounding")


def marked_optimizer(weight: torch.Tensor) -> rules.Optimizer | None:
    if not (marks := optimizer_marks(weight)):
        return None
    if len(marks) > 1:
        raise InvalidInput(f"it is marked with {len(marks)} optimizers, and can have only one")
    kind, arguments = marks[0]
    label = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    if label not in _KINDS:
        raise InvalidInput(f"it is marked with {label}, which the shards cannot apply")
    instances = marked_instances(weight) or [None]  # TorchRec's own classes may have no defaults.
    settings = _translated(getattr(instances[0], "defaults", {}) | arguments)
    decoupled = settings.pop("decoupled_weight_decay", False)
    known = _KINDS[label]().settings()
    if label == "torch.Adam" and not decoupled:
        del known["weight_decay"]  # Added to the gradient there, and decoupled here.
    if label == "torch.SparseAdam":
        settings["eps_mode"] = "sparse_adam"
    _settle_decay(settings, known)
    for name, value in settings.items():
        if value and name not in known and name not in _IMMATERIAL:
            raise InvalidInput(
                f"it is marked with {label}({name}={value!r}), which the shards cannot apply"
            )
    return _KINDS[label](**{name: settings[name] for name in known if name in settings})


def _translated(settings: dict[str, Any]) -> dict[str, Any]:
    """Rename the settings that have FBGEMM's names, which TorchRec's marks may use."""
    if "learning_rate" in settings:
        settings["lr"] = settings.pop("learning_rate")
    if "beta1" in settings or "beta2" in settings:
        first, second = settings.get("betas", rules.Adam().betas)
        settings["betas"] = (settings.pop("beta1", first), settings.pop("beta2", second))
    bound = settings.pop("max_gradient", 1.0)
    if settings.pop("gradient_clipping", False):
        settings["max_gradient"] = bound
    return settings


def _settle_decay(settings: dict[str, Any], known: dict[str, Any]) -> None:
    """In FBGEMM the mode governs only row-wise Adagrad. The rest decay in one way, or never."""
    has_modes = "weight_decay_mode" in known
    if (mode := settings.pop("weight_decay_mode", None)) is None:
        if has_modes and settings.get("weight_decay"):
            log.warning(
                "a table is marked with RowWiseAdagrad(weight_decay=%r) and no weight_decay_mode."
                " It gets L2 decay, as it does in unsharded TorchRec; sharded TorchRec applies"
                " none. Give the mark a weight_decay_mode to choose",
                settings["weight_decay"],
            )
        return
    mode = str(getattr(mode, "name", mode)).lower()
    if mode == "none":
        if has_modes or "weight_decay" not in known:
            settings["weight_decay"] = 0.0
    elif mode != "decouple" or "betas" not in known:  # Adam's and LAMB's decay is decoupled anyway.
        settings["weight_decay_mode"] = mode
