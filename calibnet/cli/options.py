"""Options that several commands share."""

from calibnet.config import SettingsParser

RECORDING_HELP = (
    "A ROS bag, a rig folder, or a drive of KITTI, KITTI-360, nuScenes, Argoverse 2, PandaSet "
    "or CMRNext."
)
RECORDINGS_HELP = f"{RECORDING_HELP} Or several, or a directory of them."
MATCHER_SETTINGS = [
    "evaluation",
    "weights",
    "procedure",
    "frames",
    "half_resolution",
    "matcher",
    "matcher_arguments",
    "occlusion_radius_px",
    "occlusion_threshold",
    "motion",
    "pairs",
    "intrinsics",
]
"""Settings that mean nothing to a command without a matcher."""


def add_outputs(parser: SettingsParser, directory: str) -> None:
    parser.add_argument("--out", default=directory, help="The directory for the results.")
    parser.add_argument("--wandb", metavar="PROJECT", help="Log to this W&B project.")
