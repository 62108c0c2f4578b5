"""Build hook that puts Theseus' pure Python files into a private folder of the wheel.

theseus-ai cannot be a plain dependency: its wheels stop at Python 3.10, and its source needs a
compiler and SuiteSparse, which the dense solver does not use.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_REQUIREMENT = "theseus-ai==0.2.3"
_WHEEL_NAME = "theseus_ai-0.2.3-cp310-cp310-manylinux_2_17_x86_64.whl"
_SHA256 = "45ed9d078f0cd38e63a7c7b9d288a59ccb300c4c3d4e2fff23e2a2b7ee3ef481"
_VENDOR = "calibnet/_vendor"


def _find_local_wheel() -> Path | None:
    """Look in the directories of an offline installation, which pip and uv name differently."""
    directories = [
        *os.environ.get("PIP_FIND_LINKS", "").split(),
        *os.environ.get("UV_FIND_LINKS", "").split(","),
    ]
    wheels = (Path(directory, _WHEEL_NAME) for directory in directories if directory)
    return next(filter(Path.is_file, wheels), None)


def _download_wheel(directory: Path) -> Path:
    options = "--no-deps --only-binary=:all: --python-version=3.10"
    options += " --platform=manylinux_2_17_x86_64 --quiet --dest"
    download = [sys.executable, "-m", "pip", "download", _REQUIREMENT, *options.split()]
    subprocess.run([*download, directory], check=True)
    return directory / _WHEEL_NAME


class TheseusHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = Path(tempfile.mkdtemp())
        editable = version == "editable"
        target = Path(self.root, _VENDOR) if editable else self._scratch / "unpacked"
        wheel = _find_local_wheel() or _download_wheel(self._scratch)
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != _SHA256:
            raise RuntimeError(f"{wheel.name} is not the published file; check your package index")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target, [n for n in archive.namelist() if n.endswith(".py")])
            [licence] = [n for n in archive.namelist() if n.endswith("/LICENSE")]
            (target / "theseus" / "LICENSE").write_bytes(archive.read(licence))
        if not editable:
            build_data["force_include"][str(target)] = _VENDOR

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._scratch)
