"""First guesses as `xyz_m` and `rpy_deg`, and from a URDF."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from scipy.spatial.transform import Rotation

from benchmarks.bag_writing import open_bag_writer
from calibnet import Camera, InputError, Rig, open_recording, read_rig
from calibnet.formats.rig_file import parse_rig
from calibnet.formats.rig_writing import format_rig
from calibnet.formats.urdf import parse_urdf
from calibnet.geometry.rig import Lidar
from calibnet.recordings.rig_folder import write_rig_folder
from tests.output.ros_files import make_pose
from tests.recordings.small_bags import LENS, make_mount, write_camera, write_scans
from tests.recordings.test_lidars import make_recording

BODY_FROM_OPTICAL = make_pose(Rotation.from_euler("xyz", [-90, 0, -90], degrees=True), [0, 0, 0])
OPTICAL_RPY = f"{-np.pi / 2} 0 {-np.pi / 2}"
LENS_FIELDS = {"width": 64, "height": 48, "intrinsics": [60, 60, 32, 24]}


def make_rpy_pose(xyz_m, rpy_deg):
    return make_pose(Rotation.from_euler("xyz", rpy_deg, degrees=True), xyz_m)


def make_urdf(*joints):
    """Each joint is a parent, a child, the attributes of its origin, and optionally a type."""
    elements = [
        f'<joint name="{child}_joint" type="{"".join(joint_type) or "fixed"}"><origin {origin}/>'
        f'<parent link="{parent}"/><child link="{child}"/></joint>'
        for parent, child, origin, *joint_type in joints
    ]
    return f'<?xml version="1.0"?><robot name="robot">{"".join(elements)}</robot>'


@pytest.mark.parametrize("pitch_deg", [None, 90, -90, 89.9999999])
def test_both_forms_agree_with_scipy_in_both_directions(pitch_deg):
    rng = np.random.default_rng(0)
    for _ in range(10):
        xyz_m, rpy_deg = rng.uniform(-3, 3, 3).tolist(), rng.uniform(-180, 180, 3).tolist()
        rpy_deg[1] = pitch_deg or rpy_deg[1]
        entry = {"xyz_m": xyz_m, "rpy_deg": rpy_deg, "verdict": "guess"}
        document = {"cameras": {"a": LENS_FIELDS | entry}, "lidars": {"a": dict(entry)}}
        rig, expected = parse_rig(yaml.safe_dump(document)), make_rpy_pose(xyz_m, rpy_deg)
        np.testing.assert_allclose(rig.get_lidar_poses()["a"], expected, atol=1e-9)
        lidar_from_camera = rig.get_poses()["a"].inverse()
        np.testing.assert_allclose(lidar_from_camera, expected @ BODY_FROM_OPTICAL, atol=1e-9)
        written = yaml.safe_load(format_rig(rig))
        for fields in (written["cameras"]["a"], written["lidars"]["a"]):
            actual = make_rpy_pose(fields["xyz_m"], fields["rpy_deg"])
            np.testing.assert_allclose(actual, expected, atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "matrix_key"), [("cameras", "camera_from_lidar"), ("lidars", "reference_from_lidar")]
)
def test_edits_of_a_result(kind, matrix_key):
    camera = Camera(LENS, make_mount(optical=True).inverse(), verdict="good")
    text = format_rig(Rig({"a": camera}, lidars={"a": Lidar(make_mount(), verdict="good")}))

    def read_edited(**changes):
        document = yaml.safe_load(text)
        document[kind]["a"] |= changes
        return getattr(parse_rig(yaml.safe_dump(document)), kind)["a"]

    assert read_edited().verdict == "good"
    with pytest.raises(InputError, match=f"5.0 cm and 0.00° from {matrix_key}; remove"):
        read_edited(xyz_m=[0.05, 0, 0])
    with pytest.raises(InputError, match="xyz_m together with rpy_deg"):
        read_edited(rpy_deg=None)
    moved = read_edited(xyz_m=[0.05, 0, 0], **{matrix_key: None})
    assert (moved.verdict, getattr(moved, matrix_key)[:3, 3].norm()) == (
        "guess",
        pytest.approx(0.05),
    )
    moved = read_edited(**{matrix_key: make_mount(0.2).tolist()})
    assert (moved.verdict, getattr(moved, matrix_key)[0, 3]) == ("guess", pytest.approx(0.2))


CAMERA_JOINTS = {
    "an optical link": [
        ("base_link", "front_camera_link", 'xyz="1 0 1.5" rpy="0 0 0"'),
        ("front_camera_link", "front_camera_optical_frame", f'rpy="{OPTICAL_RPY}"'),
    ],
    "a body link": [("base_link", "camera_front", 'xyz=" 1  0 1.5e0 "')],
    "optical axes without the word": [
        ("base_link", "cam_front", f'xyz="1 0 1.5" rpy="{OPTICAL_RPY}"')
    ],
}
LIDAR_JOINTS = [
    ("base_link", "velodyne_base_link", 'xyz="0 0 1.9" rpy="0 0 0.5"'),
    ("velodyne_base_link", "velodyne", 'xyz="0 0 0.1"'),
    ("base_link", "front_lidar", 'xyz="2 0 0.5" rpy="0 0.2 0"'),
    ("base_link", "front_wheel", "", "continuous"),
]
REFERENCE_FROM_BASE = np.linalg.inv(make_rpy_pose([0, 0, 2], [0, 0, np.degrees(0.5)]))
REFERENCE_FROM_CAMERA = REFERENCE_FROM_BASE @ make_mount(1, 0, 1.5, optical=True).numpy()


@pytest.mark.parametrize("source", ["--rig", "urdf:", "memory"])
@pytest.mark.parametrize("joints", CAMERA_JOINTS.values(), ids=CAMERA_JOINTS)
def test_a_urdf_gives_a_rig_folder_its_guesses(joints, source):
    recording = make_recording()
    write_rig_folder(recording, Path("drive"))
    Path("robot.urdf").write_text(make_urdf(*joints, *LIDAR_JOINTS), "utf-8-sig")
    document = {"urdf": "robot.urdf", "cameras": {"front": LENS_FIELDS}, "lidars": {"front": None}}
    Path("guess.yaml").write_text(yaml.safe_dump(document))
    rig_path = "guess.yaml" if source == "urdf:" else "robot.urdf"
    rig = open_recording(recording if source == "memory" else "drive", rig_path).rig
    rig = parse_rig(format_rig(rig))
    camera = rig.cameras["front"]
    assert (camera.lens, camera.verdict, rig.lidar_frame_id) == (LENS, "guess", "velodyne")
    np.testing.assert_allclose(camera.camera_from_lidar.inverse(), REFERENCE_FROM_CAMERA, atol=1e-9)
    expected = REFERENCE_FROM_BASE @ make_rpy_pose([2, 0, 0.5], [0, np.degrees(0.2), 0])
    np.testing.assert_allclose(rig.get_lidar_poses()["front"], expected, atol=1e-9)
    assert "front_wheel" not in rig.tf


def test_a_urdf_overrules_a_bags_tf_and_keeps_the_drivers_links():
    with open_bag_writer(Path("a.bag")) as bag:
        write_scans(bag)
        write_camera(bag, frame="color_optical")
        links = [
            ("lidar", "device", make_mount(9)),
            ("device", "color_optical", make_mount(optical=True)),
        ]
        bag.write("/tf_static", 0, bag.make_tf(links))
    joints = [
        ("base_link", "lidar", 'xyz="0 0 2" rpy="0 0 0.5"'),
        ("base_link", "device", 'xyz="1 0 1.5"'),
    ]
    Path("robot.urdf").write_text(make_urdf(*joints))
    camera = open_recording("a.bag", "robot.urdf").rig.cameras["cam"]
    assert camera.lens == LENS
    np.testing.assert_allclose(camera.camera_from_lidar.inverse(), REFERENCE_FROM_CAMERA, atol=1e-9)

    stated = replace(read_rig("robot.urdf"), cameras={"cam": Camera(LENS, make_mount(3))})
    assert torch.equal(open_recording("a.bag", stated).rig.get_poses()["cam"], make_mount(3))


@pytest.mark.parametrize(
    ("joints", "message"),
    [
        ([("base", "lidar", 'xyz="${height} 0 0"')], "it is xacro"),
        ([("base", "lidar", 'xyz="0,1 0 0"')], "lidar_joint: xyz=.* three numbers"),
        ([("base", "lidar", 'rpy="0 0 90"')], "in radians"),
        ([("base", "lidar", 'xyz="0 0 1900"')], "in metres"),
        ([("base", "lidar", ""), ("lidar", "base", "")], "closes a loop"),
        (
            [("base", "lidar_a", ""), ("base", "lidar_b", "")],
            "no single LiDAR link.*lidar_a, lidar_b",
        ),
        ([("base", "lidar", ""), ("base", "front_camera", "", "revolute")], "no fixed joints"),
        ([("base", "lidar", "<")], "not valid XML"),
    ],
)
def test_what_is_wrong_with_a_urdf_is_named(joints, message):
    Path("robot.urdf").write_text(make_urdf(*joints))
    with pytest.raises(InputError, match=message):
        open_recording(make_recording(), "robot.urdf")


def test_a_damaged_urdf_parses_or_gives_an_input_error():
    rng, content = np.random.default_rng(0), make_urdf(*LIDAR_JOINTS).encode()
    error_count = 0
    for _ in range(200):
        start = rng.integers(len(content))
        try:
            parse_urdf(content[:start] + content[start + rng.integers(1, 12) :])
        except InputError:
            error_count += 1
    assert 100 < error_count < 200
