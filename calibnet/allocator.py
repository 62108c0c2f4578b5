"""Keeping glibc's allocator both fast and small under many large, short-lived tensors."""

import ctypes
import os
import platform
import sys
from functools import cache

_TUNABLES = {"tcache_count": 0, "mmap_threshold": 2**25, "trim_threshold": 2**26, "arena_max": 1}
"""With one arena, what a worker thread has freed also serves the next stage."""
_FIRST_UNAFFECTED_VERSION = (2, 39)


@cache
def raise_mmap_threshold() -> None:
    """Keep each iteration's temporary tensors from being unmapped and mapped again.

    glibc adapts its thresholds to the largest block that has been freed, up to 32 MiB.
    """
    bytes(31 * 2**20)


def release_free_memory() -> None:
    """Return the heap's free pages to the kernel."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def restart_with_tunables() -> None:
    """Replace this process by one without glibc's thread cache, if its version needs that.

    That cache retains the padding of aligned blocks, so freed tensors are not merged, and a
    calibration needs half as much memory again (glibc bug 30723). It is set only at start-up.
    """
    library, version = platform.libc_ver()
    if library != "glibc" or "GLIBC_TUNABLES" in os.environ:
        return
    if tuple(map(int, version.split(".")[:2])) < _FIRST_UNAFFECTED_VERSION:
        tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in _TUNABLES.items())
        arguments = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {"GLIBC_TUNABLES": tunables})
