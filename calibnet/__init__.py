"""Targetless multi-camera LiDAR calibration.

Names load on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calibnet.adjustment.blocks import ParameterBlock, Prior
    from calibnet.adjustment.bundle import Adjustment, BundleAdjustment, ZeroGradientWarning
    from calibnet.adjustment.sensor_model import CameraObservations
    from calibnet.api.calibration import calibrate, demo, refine
    from calibnet.api.experiments import evaluate, finetune, pack, search
    from calibnet.api.files import export, inspect
    from calibnet.api.verification import check, monitor
    from calibnet.config import load_evaluation, load_settings
    from calibnet.errors import InputError
    from calibnet.geometry.distorted_lenses import DistortedPinhole, Fisheye, Mei
    from calibnet.geometry.lenses import Pinhole
    from calibnet.geometry.matches import Matches
    from calibnet.geometry.rig import Camera, Rig
    from calibnet.matching.feature_cache import FeatureCache
    from calibnet.matching.likelihood import Likelihoods
    from calibnet.matching.plugins import import_plugin
    from calibnet.matching.protocol import BatchMatcher, Matcher, MatcherCapabilities, View
    from calibnet.monitoring.monitor import Monitor
    from calibnet.recordings import open_recording
    from calibnet.recordings.files import read_rig
    from calibnet.recordings.recording import Scan
    from calibnet.results import Calibration
    from calibnet.settings import (
        AdjustmentSettings,
        EvaluationSettings,
        SelectionSettings,
        Settings,
    )
    from calibnet.thresholds import MonitorThresholds
    from calibnet.training.data.data_module import TrainingData
    from calibnet.training.data.recordings import Source
    from calibnet.training.lightning_module import MatcherTraining

__all__ = [
    "Adjustment",
    "AdjustmentSettings",
    "BatchMatcher",
    "BundleAdjustment",
    "Calibration",
    "Camera",
    "CameraObservations",
    "DistortedPinhole",
    "EvaluationSettings",
    "FeatureCache",
    "Fisheye",
    "InputError",
    "Likelihoods",
    "Matcher",
    "MatcherCapabilities",
    "MatcherTraining",
    "Matches",
    "Mei",
    "Monitor",
    "MonitorThresholds",
    "ParameterBlock",
    "Pinhole",
    "Prior",
    "Rig",
    "Scan",
    "SelectionSettings",
    "Settings",
    "Source",
    "TrainingData",
    "View",
    "ZeroGradientWarning",
    "calibrate",
    "check",
    "demo",
    "evaluate",
    "export",
    "finetune",
    "import_plugin",
    "inspect",
    "load_evaluation",
    "load_settings",
    "monitor",
    "open_recording",
    "pack",
    "read_rig",
    "refine",
    "search",
]

_NAMES_BY_MODULE = {
    "adjustment.bundle": "Adjustment BundleAdjustment ZeroGradientWarning",
    "matching.plugins": "import_plugin",
    "training.data.data_module": "TrainingData",
    "training.data.recordings": "Source",
    "training.lightning_module": "MatcherTraining",
    "api.calibration": "demo calibrate refine",
    "api.verification": "check monitor",
    "api.files": "inspect export",
    "api.experiments": "evaluate finetune pack search",
    "adjustment.blocks": "ParameterBlock Prior",
    "adjustment.sensor_model": "CameraObservations",
    "matching.feature_cache": "FeatureCache",
    "matching.likelihood": "Likelihoods",
    "matching.protocol": "BatchMatcher Matcher MatcherCapabilities View",
    "monitoring.monitor": "Monitor",
    "thresholds": "MonitorThresholds",
    "geometry.distorted_lenses": "DistortedPinhole Fisheye Mei",
    "recordings.recording": "Scan",
    "config": "load_evaluation load_settings",
    "errors": "InputError",
    "geometry.lenses": "Pinhole",
    "geometry.matches": "Matches",
    "geometry.rig": "Camera Rig",
    "recordings": "open_recording",
    "recordings.files": "read_rig",
    "results": "Calibration",
    "settings": "AdjustmentSettings EvaluationSettings SelectionSettings Settings",
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names.split():
            return getattr(import_module(f"calibnet.{module}"), name)
    raise AttributeError(f"module 'calibnet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
