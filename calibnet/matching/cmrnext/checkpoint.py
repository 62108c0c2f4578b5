"""The authors' `.tar` checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from calibnet.errors import WeightsError
from calibnet.matching.cmrnext.network import CmrNextSettings

_MIN_WIDE_ROTATION_DEG = 5
_HEADS: dict[int, Literal["none", "nll", "der"]] = {0: "none", 2: "nll", 6: "der"}


def read_checkpoint(path: Path) -> tuple[CmrNextSettings, Mapping[str, Tensor]]:
    """Load tensors and plain values only, and take the architecture from the tensors' shapes."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises many exception types
        raise WeightsError(
            "not a checkpoint of tensors and plain values, which is all that is safe to load; "
            "give a .safetensors file or one of CMRNext's .tar files, as downloaded"
        ) from error
    try:
        return _infer_settings(checkpoint["config"], checkpoint["state_dict"]), checkpoint[
            "state_dict"
        ]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise WeightsError(
            f"not in CMRNext's layout ({error!r}); give the file as downloaded"
        ) from error


def _infer_settings(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> CmrNextSettings:
    channels = tensors["fnet_lidar.conv1.weight"].shape[1]
    if config.get("use_reflectance"):
        raise ValueError("networks with a reflectance input are not supported")
    has_separate_uncertainty = "update_block_unc.flow_head.conv2.weight" in tensors
    uncertainty_channels = len(tensors["update_block.flow_head.conv2.weight"]) - 2
    if has_separate_uncertainty:
        uncertainty_channels = len(tensors["update_block_unc.flow_head.conv2.weight"])
    has_lidar_context = tensors["cnet.conv1.weight"].shape[1] == channels
    if channels == 3:  # one Fourier level has as many channels as an image
        has_lidar_context = config.get("context_encoder") == "lidar"
    return CmrNextSettings(
        fourier_levels=channels // 2,
        context="lidar" if has_lidar_context else "rgb",
        uncertainty=_HEADS[uncertainty_channels],
        separate_uncertainty=has_separate_uncertainty,
        max_depth_m=float(config["max_depth"]),
        normalise_images=bool(config["normalize_images"]),
        negate_flow=bool(config.get("al_contrario", False)),
        wide=float(config.get("max_r", _MIN_WIDE_ROTATION_DEG)) >= _MIN_WIDE_ROTATION_DEG,
    )
