"""Atomic file writes."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from calibnet.errors import InputError


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write each file to a temporary path in its directory, and then rename them all."""
    temporary_paths = {
        path: path.with_name(f".{path.name}.{secrets.token_hex(4)}") for path in contents
    }
    try:
        for path, temporary_path in temporary_paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(contents[path])
        for path, temporary_path in temporary_paths.items():
            os.replace(temporary_path, path)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}); choose another --out") from error
    finally:
        for temporary_path in filter(os.path.exists, temporary_paths.values()):
            temporary_path.unlink()
