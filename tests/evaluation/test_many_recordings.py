"""Globs, splits, per-trial rows and paired comparisons, with matchers whose error is known."""

import csv
import json
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import calibnet
from calibnet import EvaluationSettings, InputError, Settings
from calibnet.geometry import poses
from calibnet.recordings import rig_folder
from calibnet.recordings.splits import expand_recordings
from tests.helpers import MinimalMatcher

QUICK = EvaluationSettings(1, 0.1, 1, ("per_camera",), default_procedure=False)


@dataclass
class ShiftedMatcher(MinimalMatcher):
    """Its matches are exact for a camera that is `shift_m` to the right of the true one."""

    shift_m: float = 0.0

    def match(self, view, camera_from_lidar):
        offset_m = torch.tensor([self.shift_m, 0, 0])
        pose = poses.displaced(self.truth, torch.zeros(3), offset_m)
        return MinimalMatcher(pose).match(view, camera_from_lidar)[::4]


@pytest.fixture
def truth(street):
    return street.rig.require_calibrated_poses()["front"]


@pytest.fixture
def splits(street_directory):
    """Six one-frame parts of one street, under another name than its directory's."""
    Path("data").mkdir()
    Path("data/street").symlink_to(street_directory)
    entries = [f"  - {{path: stre*, cameras: [front], frames: [{i}, {i + 1}]}}" for i in range(6)]
    Path("data/splits.yaml").write_text("\n".join(["train: street", "test:", *entries]))
    return "data/splits.yaml"


def test_a_paired_comparison_over_a_split(splits, truth):
    result = calibnet.evaluate(
        f"{splits}:test",
        out="out",
        evaluation=QUICK,
        matchers=[ShiftedMatcher(truth, shift_m=0.02)],
        baseline=[ShiftedMatcher(truth, shift_m=0.08)],
    )
    assert result.recordings == [f"street[{index}:{index + 1}]" for index in range(6)]
    assert result.matcher.name == result.baseline.matcher.name == "ShiftedMatcher"
    assert result.matcher.sha256 != result.baseline.matcher.sha256
    comparison = result.comparisons["per_camera"]["all terms"]
    assert comparison.et_m.interval == pytest.approx((-0.75, -0.75), abs=0.01)
    assert (comparison.et_m.outcome, comparison.er_deg.outcome) == ("better", "tie")
    assert result.bootstrap_unit == "recordings"
    markdown = Path("out/tables.md").read_text()
    assert "| all terms | bundle adjustment | 8.00 / 0.000 | 2.00 / 0.000 | -75% (" in markdown
    assert "CMRNext" not in markdown

    with Path("out/trials.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["method"] == "no matcher"]
    starts_m = [float(row["et_m"]) for row in rows]
    assert starts_m[:6] == starts_m[6:]
    assert len(set(starts_m)) == 6, "each recording has its own starts"
    row = json.loads(Path("out/tables.json").read_text())["measured"]["per_camera"]["no matcher"]
    assert row["overall"]["et_m"] == pytest.approx(statistics.median_low(starts_m))
    assert min(starts_m) <= row["et_interval_m"][0] < row["et_interval_m"][1] <= max(starts_m)


def test_names_stay_text_and_stay_apart(street, truth):
    rig = calibnet.Rig({"front": street.rig.cameras["front"]})
    recording = replace(street, name="=1+1", rig=rig, frames=street.frames[:1])
    for parent in "ab":
        rig_folder.write_rig_folder(recording, Path(parent, "=1+1"))
    result = calibnet.evaluate(
        ["[ab]/=*", Path("a/=1+1").absolute()], None, "out", Settings(), QUICK,
        matchers=[ShiftedMatcher(truth)],
    )  # fmt: skip
    assert result.recordings == ["=1+1", "=1+1 (recording 2)"]
    assert result.rows["per_camera"]["all terms"].et_interval_m is None
    with Path("out/trials.csv").open() as file:
        assert {row["recording"][:2] for row in csv.DictReader(file)} == {"'="}


def test_training_reads_the_same_splits(splits):
    sources = [calibnet.Source("splits.yaml:train")], [calibnet.Source("splits.yaml:test")]
    data = calibnet.TrainingData("data", real=sources[0], validation=sources[1])
    assert [len(item.recording.frames) for item in data.real] == [10]
    held_out = [item.recording for item in data.list_validation_recordings()]
    assert [item.frames[0].name for item in held_out] == [f"{index:06d}" for index in range(6)]
    assert all(list(item.rig.cameras) == ["front"] for item in held_out)


def test_an_existing_path_is_never_a_pattern():
    for name in ("drive[1]", "drive1"):
        Path(name).mkdir()
    assert [part.label for part in expand_recordings("drive[1]")] == ["drive[1]"]


@pytest.mark.parametrize(
    ("content", "argument", "message"),
    [
        ("a: [street]", "s.yaml:b", "no split b; choose from: a"),
        ("a: [street]", "s.yaml", "name a split"),
        ("[street]", "s.yaml:a", "each split's name"),
        ("a: [{path: street, frame: 3}]", "s.yaml:a", "a.0.frame"),
        ("a: [{path: street, frames: [8, 11]}]", "s.yaml:a", "has 10 frames"),
        ("a: [road-*]", "s.yaml:a", "nothing matches"),
        ("a: !!python/object/apply:os.getcwd []", "s.yaml:a", "not valid YAML"),
        ("a: [street]", "missing.yaml:a", "cannot read"),
    ],
)
def test_bad_splits(street_directory, content, argument, message):
    Path("street").symlink_to(street_directory)
    Path("s.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        calibnet.evaluate(argument)


def test_a_missing_baseline_is_reported_before_any_matching(street):
    with pytest.raises(InputError, match="no weights file"):
        calibnet.evaluate(street, matchers=[ShiftedMatcher(None)], baseline="nothing.safetensors")
