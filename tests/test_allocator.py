import os
import platform
import sys

import pytest

from calibnet.allocator import restart_with_tunables


@pytest.mark.parametrize(
    ("library", "tunables", "is_restarted"),
    [
        (("glibc", "2.36"), None, True),
        (("glibc", "2.9"), None, True),
        (("glibc", "2.39"), None, False),
        (("glibc", "2.36"), "glibc.malloc.arena_max=1", False),
        (("", ""), None, False),
    ],
)
def test_only_an_affected_glibc_restarts_the_command(monkeypatch, library, tunables, is_restarted):
    calls = []
    monkeypatch.setattr(platform, "libc_ver", lambda: library)
    monkeypatch.setattr(os, "execve", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(sys, "orig_argv", ["python", "-m", "calibnet", "a b"])
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    if tunables:
        monkeypatch.setenv("GLIBC_TUNABLES", tunables)
    restart_with_tunables()
    assert len(calls) == is_restarted
    for _, arguments, environment in calls:
        assert arguments == [sys.executable, "-m", "calibnet", "a b"]
        assert "glibc.malloc.tcache_count=0" in environment["GLIBC_TUNABLES"].split(":")
