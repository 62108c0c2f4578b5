import hashlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

import calibnet
from calibnet import AdjustmentSettings, EvaluationSettings, Settings, bundled
from calibnet.adjustment.factor_graph import solve_factor_graph
from calibnet.adjustment.gaussian_factors import make_paper_priors
from calibnet.config import SettingsParser, build_settings
from calibnet.evaluation import ablation, experiment
from calibnet.evaluation.perturbations import sample_starts
from calibnet.geometry import poses
from calibnet.geometry.motion import Trajectory
from calibnet.progress import ignore_progress
from tests.helpers import MinimalMatcher, replace_frames, select_camera, write_checkpoint

QUICK = EvaluationSettings(trials=1, translation_m=0.2, rotation_deg=4, default_procedure=False)
PAPER_ROWS = ["per-frame matcher", "Stage 1", "reprojection only", "priors only", "all terms"]
DEFAULT_ROWS = ["default, without camera pairs", "default procedure"]


@pytest.fixture
def matched_frames(monkeypatch):
    """The frames that have gone through the matcher."""
    frames, real = [], experiment.estimate_frames
    monkeypatch.setattr(
        experiment,
        "estimate_frames",
        lambda views, *rest: frames.extend(view.frame for view in views) or real(views, *rest),
    )
    return frames


def test_the_tables(cli, street_directory):
    ranges = [
        "--evaluation.translation_m",
        0.3,
        "--evaluation.rotation_deg",
        5,
        "--evaluation.trials",
        1,
    ]
    status, text = cli(
        "evaluate", street_directory, "--frames", 6, *ranges, "--config", "kitti", "--out", "out"
    )
    assert status == 0
    document, markdown = (
        json.loads(Path("out/tables.json").read_text()),
        Path("out/tables.md").read_text(),
    )
    assert document["frames"] == 6
    assert list(document["measured"]) == ["per_frame", "per_camera"]
    for rows in document["measured"].values():
        assert list(rows) == ["no matcher", *PAPER_ROWS, *DEFAULT_ROWS]
        left = {method: row["cameras"]["left"] for method, row in rows.items()}
        assert (left["per-frame matcher"]["count"], left["all terms"]["count"]) == (6, 1)
        assert max(left["all terms"]["et_m"], left["default procedure"]["et_m"]) < 0.06
        assert rows["all terms"]["between"]["et_m"] < 0.1
        cell = f"{100 * left['all terms']['et_m']:.2f} / {left['all terms']['er_deg']:.3f}"
        assert cell in text
        assert cell in markdown
    per_frame, per_camera = (
        rows["no matcher"]["cameras"]["left"] for rows in document["measured"].values()
    )
    assert per_frame["er_deg"] < per_camera["er_deg"]
    start = sample_starts(torch.eye(4, dtype=torch.float64), 1, 0.3, 5, (0, 0, 1))
    assert per_camera["et_m"] == pytest.approx(float(start[0, :3, 3].norm()))
    sha256 = hashlib.sha256(bundled.WEIGHTS.read_bytes()).hexdigest()
    assert f"bundled ({sha256[:12]}) on street" in text
    assert "| all terms | bundle adjustment |" in markdown
    assert "Published, not measured here" in text
    assert re.search(r"\| all terms \|.*\| 0.89 / 0.038 \| 4.97 / 0.030 \|\n", markdown)


def test_the_cache_follows_weights_and_data_but_not_stage_2(
    street_directory, tmp_path, matched_frames
):
    directory = shutil.copytree(street_directory, tmp_path / "street")
    weights = shutil.copy(bundled.WEIGHTS, tmp_path / "w.safetensors")
    settings = Settings(frames=2, weights=(str(weights),))
    protocol = replace(QUICK, protocols=("per_camera",), cameras=("front",))

    def run(settings=settings):
        matched_frames.clear()
        return calibnet.evaluate(directory, settings=settings, evaluation=protocol).rows, sorted(
            matched_frames
        )

    first, frames = run()
    assert frames == [2, 7]
    assert run() == (first, [])
    other, frames = run(replace(settings, adjustment=AdjustmentSettings(gate_px=1)))
    assert (other == first, frames) == (False, [])

    entry = next(Path(protocol.cache).rglob("*.safetensors"))
    entry.write_bytes(entry.read_bytes()[:50])
    again, frames = run()
    assert (again, len(frames)) == (first, 1)

    shutil.copy(directory / "cameras/front/000001.jpg", directory / "cameras/front/000007.jpg")
    assert run()[1] == [7]
    content = bytearray(Path(weights).read_bytes())
    content[-4] ^= 1
    Path(weights).write_bytes(content)
    assert run()[1] == [2, 7]


def test_priors_only_is_the_minimum_of_the_priors(street):
    """The table reports Stage 1 for that row. Here the priors are minimized from the truth."""
    settings, protocol = Settings(frames=2), replace(QUICK, protocols=("per_camera",))
    row = calibnet.evaluate(street, settings=settings, evaluation=protocol).rows["per_camera"]
    with experiment.start_experiment(street, settings, protocol, ignore_progress) as started:
        fits = ablation.run_stage_1(started, "per_camera", 0)[1]
    blocks = [
        calibnet.ParameterBlock(name, street.rig.require_calibrated_poses()[name]) for name in fits
    ]
    estimates = torch.stack([fit.camera_from_lidar for fit in fits.values()])
    graph = solve_factor_graph(blocks, make_paper_priors(list(fits), estimates, 1, 5))
    for name, truth in street.rig.require_calibrated_poses().items():
        expected_m = float(poses.distance(graph.get_value(name), truth)[0])
        assert row["priors only"].cameras[name].et_m == pytest.approx(expected_m, abs=1e-5)


@pytest.mark.parametrize("change", [None, "neighbour", "replacement", "trajectory"])
def test_the_default_procedures_cache_key_covers_all_of_its_input(street, change, monkeypatch):
    """Frames 2 and 7 are sampled, 1 is a neighbour, and 0 replaces 7, whose viewpoint is 2's."""
    scans = [frame.scan()[::20] for frame in street.frames]
    scans[7] = scans[2]
    stamps_s = [-9, 0.1, 0.2, *range(3, 10)]
    recording = replace_frames(
        select_camera(street, "front"),
        lambda i: {"scan": lambda: scans[i], "lidar_stamp_s": stamps_s[i]},
    )
    runs, calibrate = [], experiment.calibrate_views
    monkeypatch.setattr(experiment, "calibrate_views", lambda *a: runs.append(1) or calibrate(*a))
    matchers, settings = (
        [MinimalMatcher(street.rig.require_calibrated_poses()["front"])],
        Settings(frames=2),
    )
    experiment.Experiment(recording, settings, QUICK, matchers).run_default_procedure(0)
    if change == "trajectory":
        trajectory = Trajectory(torch.zeros(1).double(), torch.eye(4).double()[None])
        recording = replace(recording, trajectory=trajectory)
    elif change:
        scans[1 if change == "neighbour" else 0] = scans[4]
    experiment.Experiment(recording, settings, QUICK, matchers).run_default_procedure(0)
    assert len(runs) == (2 if change else 1)


@pytest.mark.slow
def test_two_processes_share_the_matching(street_directory, matched_frames, monkeypatch):
    settings = Settings(frames=2)
    protocol = replace(QUICK, protocols=("per_camera",), cameras=("front",), default_procedure=True)
    alone = calibnet.evaluate(street_directory, settings=settings, evaluation=protocol)
    matched_frames.clear()
    monkeypatch.delattr(experiment, "calibrate_views")
    protocol = replace(protocol, devices=2, cache="other")
    shared = calibnet.evaluate(street_directory, settings=settings, evaluation=protocol)
    assert not matched_frames
    assert shared.score == pytest.approx(alone.score, abs=0.005)
    assert shared.verdicts == alone.verdicts


def test_failed_trials_stay_in_the_tables(street):
    sparse_scan = street.frames[0].scan()[:30]
    recording = replace(
        street, frames=[replace(frame, scan=lambda: sparse_scan) for frame in street.frames]
    )
    protocol = replace(QUICK, trials=2, default_procedure=True)
    result = calibnet.evaluate(
        recording, out="out", settings=Settings(frames=2), evaluation=protocol
    )
    rows = result.rows["per_camera"]
    assert rows["per-frame matcher"].cameras["left"].failed == 4
    assert [
        rows[method].cameras["left"].failed for method in [*PAPER_ROWS[1:], "default procedure"]
    ] == [2] * 5
    assert json.loads(Path("out/tables.json").read_text())["score"] is None


def test_a_failed_camera_is_no_truth(street):
    rig = calibnet.Rig({"front": replace(street.rig.cameras["front"], calibrated=False)})
    with pytest.raises(calibnet.InputError, match="not calibrated"):
        calibnet.evaluate(street, rig)


def test_kitti_odometry_with_a_cmrnext_checkpoint(cli, data, tmp_path):
    weights = write_checkpoint(tmp_path / "cmrnext-calib-LEnc-iter1.tar")
    status, text = cli(
        "evaluate", data / "native/kitti-odometry", "--config", "configs/kitti.yaml",
        "--weights", weights,
        "--frames=1", "--half_resolution=true",
        "--evaluation.trials=1", "--evaluation.default_procedure=false",
    )  # fmt: skip
    assert status == 0
    assert all(word in text for word in [*PAPER_ROWS, "image_2", "image_3", "between"])


def test_the_search_matches_once_and_its_best_settings_can_be_used(street, matched_frames):
    recording, settings = select_camera(street, "front"), Settings(frames=2)
    candidates = calibnet.search(
        recording, out="out", settings=settings, evaluation=QUICK, samples=6
    )
    assert len(matched_frames) == 3  # the two protocols share the first frame's start
    assert len({candidate.adjustment for candidate in candidates}) == 7
    assert candidates[0].score == min(candidate.score for candidate in candidates)
    best = replace(settings, adjustment=calibnet.load_settings("out/best.yaml").adjustment)
    assert calibnet.evaluate(recording, settings=best, evaluation=QUICK).score == pytest.approx(
        candidates[0].score
    )


def test_the_sweep_file_gives_a_command_that_parses():
    from wandb.wandb_agent import Agent

    sweep = yaml.safe_load(bundled.SWEEP.read_text())
    assert Agent.SWEEP_COMMAND_ENV_VAR_REGEX.fullmatch(sweep["command"][2])
    parser = SettingsParser()
    for flag in ("--out", "--wandb"):
        parser.add_argument(flag)
    parser.add_settings()
    flags = [f"--{name}={bounds['max']}" for name, bounds in sweep["parameters"].items()]
    settings = build_settings(parser.parse([*sweep["command"][3:-1], *flags]))
    assert settings.adjustment == AdjustmentSettings(16, 32, 100, 100)
