"""Results on disk, so that a long benchmark resumes, and can be shared between processes."""

import fcntl
import json
import sys
from pathlib import Path

from calibnet import bundled
from calibnet.evaluation.cache import ESTIMATOR_PACKAGES, compute_digest, compute_source_digest
from calibnet.recordings import rig_folder
from calibnet.storage import write_files

OUTPUT_DIRECTORY = Path("runs/benchmarks")
_PACKAGES = (*ESTIMATOR_PACKAGES, "simulation", "monitoring", "training")
_VERSION = compute_digest(compute_source_digest(*_PACKAGES), bundled.WEIGHTS)


def cache_recording(name, make_recording):
    """The rig folder of what this function makes, which is called only once."""
    directory = OUTPUT_DIRECTORY / "recordings" / name
    if not directory.exists():
        rig_folder.write_rig_folder(make_recording(), directory)
    return directory


def run_cases(function, cases):
    """Each case's result. Several processes share the work, and each waits for the whole."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    for case in cases:
        _load_or_run(function, case, wait=False)
    return [_load_or_run(function, case, wait=True) for case in cases]


def run_parts(parts):
    """Run those named on the command line, or all. The status is 1 if one misses its bar."""
    missed = [name for name in sys.argv[1:] or parts if not parts[name]()]
    print(f"Missed: {', '.join(missed)}" if missed else "Every bar is met.")
    sys.exit(bool(missed))


def _load_or_run(function, arguments, wait):
    """The function's result, as JSON gives it back."""
    path = (
        OUTPUT_DIRECTORY
        / "results"
        / f"{compute_digest(_VERSION, function.__name__, *arguments)}.json"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return None
        if not path.exists():
            write_files({path: json.dumps(function(*arguments)).encode()})
    return json.loads(path.read_bytes())
