"""Fine-tuning in a new domain: none, matching loss, matching and pose loss, and self-training.

    CALIBNET_DATA=... python -m benchmarks.finetuning [traffic] [pandaset] [finetune] [wrong-labels]

The training settings were chosen on the simulated streets 200 to 209, which no test uses. It
resumes where it stopped, and several copies may run at once. The status is 1 if a bar is missed.
"""

import json
import os
import statistics
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import calibnet
from benchmarks import outcomes
from benchmarks.domains import record_thermal_street, record_traffic
from benchmarks.held_out_errors import MATCH_CACHE, measure_errors, run_earlier_passes
from benchmarks.resuming import OUTPUT_DIRECTORY, cache_recording, run_cases, run_parts
from calibnet import Source, bundled
from calibnet.evaluation.statistics import compare_errors, compute_median, estimate_interval
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry import poses
from calibnet.output.tables import Table, format_error_cell
from calibnet.storage import write_files
from calibnet.training.cli import run_lightning
from calibnet.training.finetuning import pseudo_labels

SEEDS = (0, 1, 2)
NONE, MATCHING, POSE, SELF = "none", "matching loss", "matching and pose loss", "self-training"
NETWORK = "matching loss, on the whole network"
RECIPES = {
    MATCHING: ("head", "--model.pose_weight=0"),
    POSE: ("head",),
    SELF: ("self-train-head", "--data.self_labelled=false"),
    NETWORK: ("finetune", "--model.pose_weight=0"),
}
STEP_COUNTS = {
    "traffic": {MATCHING: 300, POSE: 300, SELF: 150, NETWORK: 120},
    "pandaset": {MATCHING: 100, POSE: 100, SELF: 50},
}
"""The last two methods have costlier steps."""
MIN_GAIN = 0.3
"""Of the pose loss over the matching loss, in position and in angle."""
FINETUNE_CASES = (("eval/kitti-00", "simulation"),)
"""Those weights have seen no real rig."""
FINETUNE_STEP_COUNT, MIN_FINETUNE_GAIN = 90, 1 / 3


def list_sources(domain):
    """Return the training sources, and the test sources, which are the bootstrap's clusters."""
    if domain == "traffic":
        return tuple(
            [
                Source(
                    str(cache_recording(f"traffic-{seed}", partial(record_traffic, seed, count)))
                )
                for seed in seeds
            ]
            for seeds, count in ((range(100, 124), 6), (range(16), 10))
        )
    drive = Source(str(Path(os.environ["CALIBNET_DATA"], "hard/pandaset")), scan_direction=0)
    names = ("front", "front_left", "left", "back")
    tests = [replace(drive, cameras=(n,), frames=f) for f in ((14, 20), (20, 26)) for n in names]
    return [replace(drive, frames=(0, 13))], tests


def hide_labels(source, path):
    """Return the source with the bundled weights' estimate in place of its true calibration."""
    _, estimates, rig = run_earlier_passes(source)
    write_files({path: format_rig(rig.with_labels(estimates)).encode()})
    return replace(source, rig=str(path.absolute()))


def run_method(domain, method, seed):
    training, tests = list_sources(domain)
    if method == NONE:
        return {"errors": measure_errors((), tests), "seconds": 0}
    out = OUTPUT_DIRECTORY / "finetuning" / f"{domain} {method} {seed}"
    if method == SELF:
        training = [hide_labels(item, out / f"{i}.yaml") for i, item in enumerate(training)]
    (config, *options), start_s = RECIPES[method], time.process_time()
    run_lightning([
        "fit", f"--config={bundled.find_config(config)}", *options,
        f"--data.real={json.dumps(list(map(asdict, training)))}", f"--data.seed={seed}",
        f"--seed_everything={seed}", "--data.held_out=0", "--data.validation_rigs=1",
        "--data.cache=null", "--trainer.limit_val_batches=0", f"--model.match_cache={MATCH_CACHE}",
        f"--trainer.max_steps={STEP_COUNTS[domain][method]}", f"--trainer.default_root_dir={out}",
        "--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false",
    ])  # fmt: skip
    seconds = time.process_time() - start_s
    return {"errors": measure_errors([out / "weights.safetensors"], tests), "seconds": seconds}


def compare_methods(domain):
    runs = {NONE: run_cases(run_method, [(domain, NONE, 0)]) * len(SEEDS)}
    for method in STEP_COUNTS[domain]:
        runs[method] = run_cases(run_method, [(domain, method, seed) for seed in SEEDS])
    errors = {method: np.array([run["errors"] for run in runs[method]]) for method in runs}
    seeds, scenes, _ = (axis.ravel().tolist() for axis in np.indices(errors[NONE].shape[:3]))

    def compare(baseline, method):
        pair = (errors[name].reshape(-1, 2) for name in (baseline, method))
        return compare_errors(*pair, scenes, seeds)

    rows = []
    for method, values in errors.items():
        columns = values.reshape(-1, 2).T
        bounds = zip(*(estimate_interval(c, scenes, seeds) for c in columns), strict=True)
        seed_medians = [map(compute_median, item.reshape(-1, 2).T) for item in values]
        rows.append([
            method,
            format_error_cell(*map(compute_median, columns)),
            " to ".join(format_error_cell(*bound) for bound in bounds),
            ", ".join(format_error_cell(*medians) for medians in seed_medians),
            f"{min(run['seconds'] for run in runs[method]):.0f}",
        ])  # fmt: skip
    header = ["method", "median", "95% interval", "each seed", "CPU seconds"]
    print(Table(f"{domain} (cm / °)", header, rows).to_markdown())
    pairs = [(NONE, method) for method in STEP_COUNTS[domain]]
    pairs += [(baseline, POSE) for baseline in (MATCHING, NETWORK) if baseline in errors]
    rows = [[b, a, *(change.format_text() for change in compare(a, b))] for a, b in pairs]
    print(Table("Paired changes", ["method", "against", "Et", "ER"], rows).to_markdown())
    return all(
        change.outcome == "better" and change.relative_change <= -MIN_GAIN
        for change in compare(MATCHING, POSE)
    )


def open_with_guess(directory, seed):
    return outcomes.perturb_guesses(calibnet.open_recording(directory), seed, 0.3, 10)


def run_finetune(name, weights):
    """Return the errors of `calibrate` and of `finetune`, on the whole recording."""
    directory = Path(os.environ["CALIBNET_DATA"], name)
    truth, recording = calibnet.open_recording(directory).rig, open_with_guess(directory, 0)
    settings = calibnet.Settings(weights=(weights,))
    tuned = calibnet.finetune(recording, steps=FINETUNE_STEP_COUNT, settings=settings)
    [after] = tuned.calibrations
    before = calibnet.calibrate(recording, settings=settings) if tuned.judgement.better else after

    def measure_median_errors(result):
        pairs = zip(
            result.rig.require_poses().values(), truth.require_poses().values(), strict=True
        )
        columns = zip(*(poses.measure_distance(*pair) for pair in pairs), strict=True)
        return list(map(statistics.median, columns))

    return [measure_median_errors(before), measure_median_errors(after), tuned.judgement.reason]


def benchmark_finetune():
    results = run_cases(run_finetune, FINETUNE_CASES)
    rows = [
        [*case, format_error_cell(*before), format_error_cell(*after), reason]
        for case, (before, after, reason) in zip(FINETUNE_CASES, results, strict=True)
    ]
    header = ["set", "weights", "before", "after", "judgement"]
    print(Table("calibnet finetune (cm / °)", header, rows).to_markdown())
    return any(after[0] <= (1 - MIN_FINETUNE_GAIN) * before[0] for before, after, _ in results)


def run_with_wrong_labels(seed):
    """The first labels are 15 cm and 0.7° from the truth, and pass for good."""
    directory = cache_recording("thermal-100", partial(record_thermal_street, 100, 30, 2))
    calibrate = pseudo_labels.calibrate_recording
    truth = calibnet.open_recording(directory).rig.require_calibrated_poses()
    directions = torch.randn(2, 3, generator=torch.Generator().manual_seed(seed)).double()
    axis, direction = torch.nn.functional.normalize(directions)

    def calibrate_wrongly(*arguments):
        results = calibrate(*arguments)
        moved = {
            n: poses.displaced(pose, 0.7 * axis, 0.15 * direction) for n, pose in truth.items()
        }
        overrides = {"verdict": "good", "sigma_m": (0.015,) * 3, "sigma_deg": (0.04,) * 3}
        cameras = {name: replace(camera, **overrides) for name, camera in results.cameras.items()}
        return replace(results, rig=results.rig.with_labels(moved), cameras=cameras)

    with patch.object(pseudo_labels, "calibrate_recording", calibrate_wrongly):
        tuned = calibnet.finetune(open_with_guess(directory, seed), steps=90)
    [result], rows = tuned.calibrations, []
    for name, pose in result.rig.require_poses().items():
        metres, degrees = map(float, poses.distance(pose, truth[name]))
        rows.append([name, tuned.judgement.better, result.cameras[name].verdict, metres, degrees])
    return rows


def benchmark_wrong_labels():
    results = [
        [seed, *row]
        for seed, seed_rows in enumerate(run_cases(run_with_wrong_labels, SEEDS))
        for row in seed_rows
    ]
    rows = [
        [str(s), n, "new" if b else "old", v, format_error_cell(*e)] for s, n, b, v, *e in results
    ]
    header = ["seed", "camera", "weights", "verdict", "error"]
    print(Table("From labels 15 cm / 0.7° wrong (cm / °)", header, rows).to_markdown())
    return all(v != "good" or (m < 0.1 and d < 0.5) for *_, v, m, d in results)


if __name__ == "__main__":
    run_parts(
        {domain: partial(compare_methods, domain) for domain in STEP_COUNTS}
        | {"finetune": benchmark_finetune, "wrong-labels": benchmark_wrong_labels}
    )
