"""The training step, without a trainer."""

import pytest
import torch

from calibnet import InputError
from calibnet.geometry import poses
from calibnet.matching.protocol import View
from calibnet.matching.weights import save_networks
from calibnet.training.data.crops import CropSettings
from calibnet.training.data.flow_crops import FlowCropSettings
from calibnet.training.data.recordings import LabelledRecording
from calibnet.training.data.samples import RigSamples
from calibnet.training.lightning_module import MatcherTraining
from calibnet.training.losses.pose import compute_consistency_loss
from tests.helpers import load_cascade, write_checkpoint

SMALL = CropSettings(96, 64, (330, 400), shift_px=10, points=128)
SMALL_FLOW = FlowCropSettings(64, 64, translation_m=0.1, rotation_deg=0.5, points=200)


def make_batch(street, crop_sampler, camera_count, frame_count):
    return [
        RigSamples([LabelledRecording(street)], crop_sampler, camera_count, frame_count, (3,), 20)[
            0
        ]
    ]


def make_module_and_batch(kind, street, directory, **options):
    options = {"matching_weight": 0, "pose_weight": 1, "freeze_statistics": True} | options
    if kind == "compact":
        return MatcherTraining("bundled", **options), make_batch(street, SMALL, 2, 4)
    path = write_checkpoint(directory / "a.tar", kind.removeprefix("cmrnext").strip())
    return MatcherTraining(str(path), **options), make_batch(street, SMALL_FLOW, 1, 2)


@pytest.mark.parametrize(
    ("kind", "first_layers", "learning_rate"),
    [
        ("compact", ["image_encoder.stem.0", "lidar_encoder.stem.0"], 3e-4),
        ("cmrnext", ["fnet_img.conv1", "fnet_lidar.conv1", "cnet.conv1"], 2e-5),
    ],
)
def test_the_pose_loss_alone_reaches_the_first_layer_and_halves_the_error(
    kind, first_layers, learning_rate, street, tmp_path
):
    module, batch = make_module_and_batch(kind, street, tmp_path)
    adam, errors = torch.optim.Adam(module.parameters(), learning_rate), []
    for step in range(40):
        solution = module.compute_losses(batch, True)[2]
        errors.append(torch.stack(poses.distance(solution.estimates, solution.labels)).mean(1))
        if (errors[-1] <= errors[0] / 2).all():
            break
        adam.zero_grad()
        solution.loss.backward()
        if step == 0:
            assert all(module.network.get_submodule(n).weight.grad.norm() > 0 for n in first_layers)
        adam.step()
    assert (errors[-1] <= errors[0] / 2).all(), errors

    # The confidence head has learnt, survives the export, and is used in calibration.
    save_networks(module.get_networks(), tmp_path / "w.safetensors")
    matcher = load_cascade(weights=(str(tmp_path / "w.safetensors"),))[-1]
    camera = street.rig.cameras["front"]
    view = View(
        0,
        street.load_image(0, "front")[:, :128, :256],
        street.frames[0].scan(),
        camera.lens.crop(0, 0, 256, 128),
    )
    matches = matcher.match_view(view, camera.camera_from_lidar)
    assert getattr(matches, "weight", matches.confidence).std() > 0


def test_the_consistency_loss_of_crops_reaches_the_first_layer(street):
    options = {"matching_weight": 0, "consistency_weight": 1, "freeze_statistics": True}
    module, batch = MatcherTraining("bundled", **options), make_batch(street, SMALL, 1, 8)
    matches = module.compute_losses(batch, False)[1].matches
    compute_consistency_loss(batch, matches, module.adjustment).loss.backward()
    assert module.network.image_encoder.stem[0].weight.grad.norm() > 0


def test_an_uncertainty_head_serves_as_the_confidence(street, tmp_path):
    module, batch = make_module_and_batch("cmrnext nll_frozen", street, tmp_path)
    module.compute_losses(batch, True)[2].loss.backward()
    assert module.network.confidence_head is None
    assert module.network.update_block_unc.flow_head.conv2.weight.grad.norm() > 0


def test_chunks_give_the_same_gradients_and_save_few_activations(street):
    def compute_gradient(chunk, frame_count):
        module, saved_bytes = (
            MatcherTraining("bundled", pose_weight=1, freeze_statistics=True, chunk=chunk),
            {},
        )

        def pack(tensor):
            saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            matching, _, solution = module.compute_losses(
                make_batch(street, CropSettings(), 1, frame_count), True
            )
        (matching + solution.loss).backward()
        return module.network.image_encoder.stem[0].weight.grad, sum(saved_bytes.values())

    (unchunked, unchunked_bytes), (chunked, chunked_bytes) = (
        compute_gradient(12, 12),
        compute_gradient(2, 12),
    )
    assert (unchunked - chunked).norm() < 0.01 * unchunked.norm()
    assert chunked_bytes < unchunked_bytes / 12


@pytest.mark.parametrize("kind", ["compact", "cmrnext"])
def test_under_mixed_precision_positions_and_the_solver_stay_at_full_precision(
    kind, street, tmp_path
):
    module, batch = make_module_and_batch(kind, street, tmp_path)
    with torch.no_grad():
        full = module.compute_losses(batch, True)
        with torch.autocast("cpu", torch.bfloat16):
            mixed = module.compute_losses(batch, True)
    assert mixed[1].matches[0][0].pixels.dtype == torch.float32
    assert mixed[2].estimates.dtype == torch.float64
    assert mixed[0] != full[0]
    assert float(mixed[0]) == pytest.approx(float(full[0]), rel=0.02)
    differences = mixed[1].matches[0][0].pixels - full[1].matches[0][0].pixels
    assert differences.norm(dim=1).median() < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 2}, "from 0 to 1"),
        ({"freeze": ("encoder",)}, "choose from image_encoder"),
        ({"freeze": ("image_encoder", "lidar_encoder")}, "nothing to train"),
        ({"matching_weight": 0}, "above 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        MatcherTraining("bundled", **options)
