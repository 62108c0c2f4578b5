import gzip
import io
import json
import pickle
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import calibnet
from calibnet.errors import DamagedFrameError
from calibnet.geometry import poses
from calibnet.recordings import pandaset
from calibnet.recordings.pickled_tables import parse_dataframe


class _State:
    """Takes the place of pandas' classes, so that the sample loads with Python's own unpickler."""

    def __init__(self, *arguments):
        pass

    def __setstate__(self, state):
        self.state = state


class _SampleUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("pandas"):
            return _State
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


@pytest.fixture
def sample(data):
    return data / "native/pandaset/001"


def project_as_the_data_set_does(sample, camera):
    """Return the pixels and depths of the first scan's Pandar64 points, with NumPy and SciPy."""
    content = gzip.decompress((sample / "lidar/00.pkl.gz").read_bytes())
    values, [scanner] = _SampleUnpickler(io.BytesIO(content)).load().state["_data"].state[1]
    pose = json.loads((sample / f"camera/{camera}/poses.json").read_text())[0]
    lens = json.loads((sample / f"camera/{camera}/intrinsics.json").read_text())
    rotation = Rotation.from_quat([pose["heading"][key] for key in "xyzw"])
    points = values[:3, scanner == 0].T - [pose["position"][key] for key in "xyz"]
    x, y, z = rotation.inv().apply(points).T
    return np.column_stack([lens["fx"] * x / z + lens["cx"], lens["fy"] * y / z + lens["cy"]]), z


@pytest.mark.parametrize("name", ["front_camera", "left_camera"])
def test_points_land_on_the_pixels_of_the_data_sets_own_poses(sample, name):
    recording = calibnet.open_recording(sample.parent)
    [frame], camera, trajectory = (
        recording.frames,
        recording.rig.cameras[name],
        recording.trajectory,
    )
    expected, depths_m = project_as_the_data_set_does(sample, name)
    is_visible = (depths_m > 1) & camera.lens.contains(torch.from_numpy(expected)).numpy()
    assert is_visible.sum() > 5000
    world_from_exposure, world_from_scan = map(
        trajectory.interpolate_pose, (frame.camera_stamps_s[name], frame.lidar_stamp_s)
    )
    pose = camera.camera_from_lidar @ poses.inverse(world_from_exposure) @ world_from_scan
    pixels = camera.lens.project(poses.transform(pose, frame.scan().points))[0].numpy()
    assert np.abs(pixels - expected)[is_visible].max() < 0.05

    # Training and evaluation move the scan to the exposure in the same way.
    view = calibnet.Source(str(sample)).open_recording(Path()).load_view(name, 0)
    pixels = camera.lens.project(poses.transform(camera.camera_from_lidar, view.scan.points))[0]
    assert np.abs(pixels.numpy() - expected)[is_visible].max() < 0.05


def test_the_cameras_agree_with_the_published_static_calibration(data, sample):
    """The rig folder holds it, for the scanner's frame; the pose between two cameras has none."""
    native = calibnet.open_recording(sample).rig.get_poses()
    static = calibnet.read_rig(data / "hard/pandaset/rig.yaml").get_poses()
    metres, degrees = poses.measure_distance(
        native["left_camera"] @ poses.inverse(native["front_camera"]),
        static["left"] @ poses.inverse(static["front"]),
    )
    assert metres < 0.015  # the sequence's poses and that calibration differ by 1 cm
    assert degrees < 0.03
    origin = calibnet.open_recording(sample).frames[0].scan().origin
    expected = (poses.inverse(native["front_camera"]) @ static["front"])[:3, 3]
    assert (origin - expected).norm() < 0.01


def pickle_table(columns, protocol, monkeypatch):
    """Pickle stand-ins in the layout of a DataFrame of pandas 1.0, with a block for each column."""
    module = types.ModuleType("pandas.core.frame")
    for name in ("pandas", "pandas.core", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)

    def make_object(name, arguments=(), state=None):
        if not hasattr(module, name):
            members = {"__module__": module.__name__, "__reduce__": lambda self: self.recipe}
            setattr(module, name, type(name, (), members))
        item = getattr(module, name)()
        item.recipe = type(item), arguments, state
        return item

    names = [make_object("Index", (0, {"data": np.array([n], object)})) for n in columns]
    blocks = [values[None] for values in columns.values()]
    manager = make_object("BlockManager", state=([], blocks, names, {}))
    return pickle.dumps(make_object("DataFrame", state={"_data": manager}), protocol)


@pytest.mark.parametrize("protocol", [3, 4])
def test_columns_of_any_numeric_type_and_any_corruption(protocol, monkeypatch):
    rng = np.random.default_rng(protocol)
    columns = {code: rng.uniform(0, 99, 7).astype(code) for code in ("<f8", ">f4", "u1", "<i8")}
    content = pickle_table(columns, protocol, monkeypatch)
    np.testing.assert_equal(parse_dataframe(content), columns)
    outcomes = set()
    for _ in range(1000):
        damaged = bytearray(content)
        damaged[rng.integers(len(content))] = rng.integers(256)
        try:
            outcomes.add(type(parse_dataframe(bytes(damaged))))
        except ValueError:
            outcomes.add(ValueError)
    assert outcomes == {dict, ValueError}


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


@pytest.mark.parametrize("kind", ["object", "column", "protocol 0", "oversized", "truncated"])
def test_no_scan_runs_code(kind, monkeypatch):
    contents = {
        "object": pickle.dumps(Payload(), 3),
        "column": pickle_table({"x": np.array([Payload()])}, 3, monkeypatch),
        "protocol 0": pickle.dumps(Payload(), 0),
    }
    monkeypatch.setattr(pandaset, "MAX_SCAN_BYTES", 5000)
    compressed = gzip.compress(contents.get(kind, bytes(6000)))
    Path("00.pkl.gz").write_bytes(compressed[:20] if kind == "truncated" else compressed)
    with pytest.raises(DamagedFrameError, match="not a PandaSet scan"):
        pandaset._read_scan(Path("00.pkl.gz"), torch.eye(4))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("camera/left_camera/intrinsics.json", '{"fx": 900}', "fy: Field required"),
        ("camera/left_camera/timestamps.json", "[1.0]", "80 poses and 1 stamps"),
        ("lidar/poses.json", "[{", "Invalid JSON"),
    ],
)
def test_damaged_tables(sample, file_name, content, message):
    shutil.copytree(sample, "001", copy_function=shutil.copyfile)
    Path("001", file_name).write_text(content)
    with pytest.raises(calibnet.InputError, match=message):
        calibnet.open_recording("001")
