"""Compare the bundle adjustment with SciPy, Ceres and PoseLib. Resumes from cached results.

python -m benchmarks.adjustment [--threads N]
"""

import argparse
import json
import multiprocessing
import statistics
import time
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from benchmarks.peers import SOLVERS
from benchmarks.problems import make_problem, measure_max_error
from calibnet.output.tables import Table
from calibnet.storage import write_files

CASES = {f"{c} × 1e{e}": [10**e] * c for e in (3, 4, 5, 6) for c in (1, 2, 6, 12)}
CASES["2, unequal: 1e5 and 1e3"] = [100_000, 1000]
CASES["6, unequal: 1e5 to 300"] = [100_000, 30_000, 10_000, 3000, 1000, 300]
MAX_SCIPY_JACOBIAN_BYTES = 1e9
"""SciPy holds several copies of its dense Jacobian, and needs minutes beyond this."""
MIN_SECONDS_PER_CELL = 1.5


def measure_solvers(counts):
    """Return each solver's median seconds and maximum distance from the float64 optimum."""
    cells = {}
    for name, solver in SOLVERS.items():
        if name == "SciPy" and 16 * sum(counts) * 6 * len(counts) > MAX_SCIPY_JACOBIAN_BYTES:
            continue
        solver(make_problem([100] * len(counts)))  # warm-up
        times, errors = [], []
        while sum(times) < MIN_SECONDS_PER_CELL and len(times) < 15:
            cameras = make_problem(counts, seed=100 + len(times))
            start = time.perf_counter()
            estimate = solver(cameras)
            times.append(time.perf_counter() - start)
            if len(errors) < 3:
                errors.append(measure_max_error(estimate, SOLVERS["calibnet float64"](cameras)))
        metres, degrees = map(max, zip(*errors, strict=True))
        cells[name] = {"s": statistics.median(times), "gap_m": metres, "gap_deg": degrees}
    return cells


def measure_peak_mb(counts):
    """Return the peak RSS above inputs and imports, with default priors and gate. Linux only."""
    from calibnet import BundleAdjustment

    def read_status_mb(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1e3

    lenses, matches, starts = [], [], []
    for seed, count in enumerate(counts):
        [camera] = make_problem([count], seed)
        lenses.append(camera.lens)
        matches.append(camera.build_matches(torch.float32))
        starts.append(torch.tensor(camera.start))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read_status_mb("VmRSS")
    BundleAdjustment()(lenses, matches, torch.stack(starts))
    return read_status_mb("VmHWM") - before


def build_tables(results):
    def format_time(cells, name):
        if name not in cells:
            return "not run"
        ms, ratio = 1000 * cells[name]["s"], cells[name]["s"] / cells["calibnet"]["s"]
        time_text = f"{ms:.1f}" if ms < 100 else f"{ms:.0f}"
        return (
            time_text
            if name.startswith("calibnet")
            else f"{time_text} ({ratio:.{2 if ratio < 1 else 1}f}×)"
        )

    times = [[case, *(format_time(results[case], name) for name in SOLVERS)] for case in CASES]
    yield Table(
        "Milliseconds, and how many times calibnet's", ["cameras × matches", *SOLVERS], times
    )
    errors = [
        [
            f"{scale * max(results[c][name][key] for c in CASES if name in results[c]):.2g}"
            for name in SOLVERS
        ]
        for key, scale in (("gap_m", 1000), ("gap_deg", 1))
    ]
    yield Table(
        "Largest distance from the float64 optimum",
        ["", *SOLVERS],
        [["mm", *errors[0]], ["degrees", *errors[1]]],
    )
    memory = {
        key.removeprefix("memory "): f"{mb:.0f}" for key, mb in results.items() if key not in CASES
    }
    yield Table("Peak MB above inputs and imports", list(memory), [list(memory.values())])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    threadpool_limits(threads)
    path = Path(f"runs/benchmarks/adjustment-{threads}.json")
    results = json.loads(path.read_text()) if path.exists() else {}
    for case, counts in CASES.items():
        if case not in results:
            results[case] = measure_solvers(counts)
            write_files({path: json.dumps(results).encode()})
    for case in ("12 × 1e5", "6 × 1e6", "12 × 1e6"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results[f"memory {case}"] = pool.apply(measure_peak_mb, [CASES[case]])
    print("\n".join(table.to_markdown() for table in build_tables(results)))


if __name__ == "__main__":
    main()
