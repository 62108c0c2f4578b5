"""The configs and weights that ship with the package."""

from pathlib import Path

from calibnet.errors import InputError

_PACKAGE = Path(__file__).parent
# A wheel holds these directories inside the package, and a checkout beside it.
_ROOT = _PACKAGE / "_files" if (_PACKAGE / "_files").is_dir() else _PACKAGE.parent

WEIGHTS = _ROOT / "checkpoints" / "compact.safetensors"
SIMULATION_WEIGHTS = _ROOT / "checkpoints" / "simulation.safetensors"
SWEEP = _ROOT / "configs" / "sweeps" / "stage2.yaml"
THESEUS = _PACKAGE / "_vendor"


def find_weights(name: Path | str) -> Path:
    """Return the bundled file for the names `bundled` and `simulation`, and otherwise the path."""
    return {"bundled": WEIGHTS, "simulation": SIMULATION_WEIGHTS}.get(str(name), Path(name))


def find_config(name: Path | str) -> Path:
    """Return a file, or the bundled config `kitti`, `kitti.yaml` or `configs/kitti.yaml`."""
    if Path(name).is_file():
        return Path(name)
    bundled = {path.stem: path for path in sorted((_ROOT / "configs").glob("*.yaml"))}
    if config_path := bundled.get(str(name).removeprefix("configs/").removesuffix(".yaml")):
        return config_path
    raise InputError(f"there is no config {name}; give a YAML file or one of: {', '.join(bundled)}")
