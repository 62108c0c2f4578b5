"""The GPU against the CPU. `scripts/test-gpu` runs these."""

from dataclasses import replace

import pytest
import torch

import calibnet
from benchmarks.problems import make_problem, measure_max_error
from calibnet import (
    AdjustmentSettings,
    BundleAdjustment,
    CameraObservations,
    ParameterBlock,
    Settings,
)
from calibnet.adjustment.sensor_model import compute_focal_scale_jacobian
from calibnet.geometry import poses
from calibnet.matching.protocol import View
from calibnet.simulation.drives import drive
from calibnet.simulation.scene import Lidar
from calibnet.training.data.crops import CropSettings
from calibnet.training.data.recordings import LabelledRecording
from calibnet.training.data.samples import RigSamples
from calibnet.training.lightning_module import MatcherTraining
from tests.helpers import (
    assert_near,
    load_cascade,
    perturb_rig,
    select_camera,
    solve_problem,
    write_checkpoint,
)

pytestmark = pytest.mark.cuda
DEVICES = ("cpu", "cuda")


@pytest.fixture(autouse=True)
def enable_tf32():
    """Convolutions use TF32 by default, and many callers enable it for matrix products too."""
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_transformed_points_keep_their_precision():
    pose = poses.exp(torch.tensor([0.3, -0.2, 1, 0.5, 0, 0], dtype=torch.float64))
    points = 50 * torch.randn(100_000, 3, generator=torch.Generator().manual_seed(0))
    errors = poses.transform(pose, points.cuda()).cpu() - poses.transform(pose, points.double())
    assert errors.abs().max() < 1e-4


@pytest.mark.parametrize(("dtype", "metres"), [(torch.float64, 1e-6), (torch.float32, 2e-4)])
@pytest.mark.parametrize("counts", [[500], [50_000, 300, 4000]])
def test_the_adjustment(counts, dtype, metres):
    cameras = make_problem(counts, weighted=True)
    cpu, gpu = (solve_problem(cameras, AdjustmentSettings(), dtype, device) for device in DEVICES)
    assert gpu.camera_from_lidar.device.type == DEVICES[1]
    assert gpu.converged.all()
    assert measure_max_error(gpu.camera_from_lidar.cpu(), cpu.camera_from_lidar)[0] < metres


def test_the_adjustments_gradients():
    [camera], gradients = make_problem([300]), []
    for device in DEVICES:
        pixels = torch.tensor(camera.pixels, requires_grad=True)
        matches = replace(camera.build_matches(), pixels=pixels).to(device)
        result = BundleAdjustment()([camera.lens], [matches], torch.tensor(camera.start)[None])
        gradients += torch.autograd.grad(result.camera_from_lidar.sum(), pixels)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-9)


def test_a_training_step_through_the_adjustment(street):
    samples = RigSamples([LabelledRecording(street)], CropSettings(), 2, 4, (0,), 20)
    gradients = []
    for device in DEVICES:
        torch.manual_seed(0)
        module = MatcherTraining("bundled", pose_weight=1, freeze_statistics=True).to(device)
        batch = module.transfer_batch_to_device([samples[0], samples[1]], torch.device(device), 0)
        module.compute_losses(batch, True)[2].loss.backward()
        gradients.append(next(module.network.parameters()).grad.flatten().cpu())
    assert torch.cosine_similarity(*gradients, 0) > 0.95


@pytest.mark.parametrize("matcher", ["compact", "cmrnext"])
def test_the_matchers(street, matcher, tmp_path):
    weights = (str(write_checkpoint(tmp_path / "a.tar", "nll")),) if matcher == "cmrnext" else ()
    camera = street.rig.cameras["front"]
    view = View(0, street.load_image(4, "front"), street.frames[4].scan(), camera.lens)
    for pair in zip(*(load_cascade(weights=weights, device=d) for d in DEVICES), strict=True):
        cpu, gpu = (
            matching_pass.match_view(view, camera.camera_from_lidar) for matching_pass in pair
        )
        assert gpu.pixels.device.type == DEVICES[1]
        # Rounding can move a point across a pixel's border, so rows are paired by their points.
        distance, row = torch.cdist(cpu.points[:1000].double(), gpu.points.cpu().double()).min(1)
        assert (distance < 1e-3).float().mean() > 0.95
        assert (cpu.pixels[:1000] - gpu.pixels.cpu()[row]).norm(dim=1).median() < 0.1


@pytest.mark.parametrize("procedure", ["rounds", "paper"])
def test_a_whole_calibration(street, procedure):
    recording = perturb_rig(street, 0.3, 10)
    cpu, gpu = (
        calibnet.calibrate(recording, settings=Settings(procedure, device=d)) for d in DEVICES
    )
    for name, pose in cpu.rig.require_calibrated_poses().items():
        metres, degrees = poses.distance(pose, gpu.rig.require_calibrated_poses()[name])
        assert metres < 0.005
        assert degrees < 0.02


def test_a_free_focal_length():
    [camera], values = make_problem([2000]), []
    jacobians = {"focal": compute_focal_scale_jacobian(camera.lens)}
    blocks = [
        ParameterBlock("pose", torch.tensor(camera.start)),
        ParameterBlock("focal", torch.tensor([0.01]), metres_per_unit=10),
    ]
    for device in DEVICES:
        observations = CameraObservations(
            camera.lens, camera.build_matches().to(device), "pose", {}, jacobians
        )
        values.append(
            float(BundleAdjustment().solve_blocks(blocks, [observations]).values["focal"])
        )
    assert values[1] == pytest.approx(values[0], abs=1e-7)
    assert abs(values[1]) < 0.001


@pytest.fixture(scope="module")
def moving(street):
    return drive(street.rig, Lidar(48, columns=1024), frames=60, seed=1, offsets_s={"left": 0.02})


def test_a_calibration_in_motion(moving):
    recording = perturb_rig(moving, 0.3, 10)
    cpu, gpu = (
        calibnet.calibrate(recording, settings=Settings(frames=10, device=d)) for d in DEVICES
    )
    assert_near(gpu.rig.require_calibrated_poses(), cpu.rig.require_calibrated_poses(), 0.005, 0.02)
    assert gpu.cameras["left"].time_offset_s == pytest.approx(0.02, abs=0.003)


def test_the_monitor_takes_scans_and_images_on_the_gpu(moving):
    monitor, events = (
        calibnet.Monitor(moving.rig.select_cameras(["front"]), Settings(device="cuda")),
        [],
    )
    for frame in moving.frames[:22]:
        scan = calibnet.Scan(**{name: column.cuda() for name, column in vars(frame.scan()).items()})
        events += monitor.update(
            scan, {"front": frame.images["front"]().cuda()}, frame.lidar_stamp_s
        )
    assert {event.kind for event in events} == {"steady"}


def test_finetuning(street):
    result = calibnet.finetune(
        select_camera(street, "front"), steps=6, settings=Settings(device="cuda")
    )
    assert result.judgement.images == 3
    assert_near(
        result.calibrations[0].rig.require_calibrated_poses(),
        street.rig.require_calibrated_poses(),
        0.05,
        0.2,
    )
