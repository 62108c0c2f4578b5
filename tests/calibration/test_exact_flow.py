"""The whole CMRNext path but the network, which is replaced by the flow that it is trained on."""

from dataclasses import replace

import pytest

from calibnet import MatcherCapabilities, Rig, Settings, load_settings, open_recording
from calibnet.calibration.pipeline import calibrate_recording
from calibnet.estimation.two_stage import run_two_stage_procedure
from calibnet.matching.cascade import make_cascade
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.preprocessing.view_builder import ViewBuilder
from calibnet.progress import ignore_progress
from calibnet.simulation.recordings import mounted, simulate
from tests.helpers import LENSES, ExactFlow, assert_near, perturb_rig


def run_paper_procedure(recording, matchers):
    builder, settings = ViewBuilder(FrameLoader(recording)), load_settings("kitti")
    return run_two_stage_procedure(builder, make_cascade(matchers), settings, ignore_progress)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("half", "metres", "degrees"), [(False, 0.001, 0.005), (True, 0.005, 0.02)]
)
def test_the_papers_procedure_recovers_a_real_rig(data, half, metres, degrees, seed):
    recording = open_recording(data / "native/kitti-odometry")
    cascade = ExactFlow.make_matchers(recording, half)
    fits = run_paper_procedure(perturb_rig(recording, 1.5, 20, seed), cascade)
    assert all(fit.is_converged for fit in fits.values())
    assert_near(
        {n: f.camera_from_lidar for n, f in fits.items()},
        recording.rig.require_calibrated_poses(),
        metres,
        degrees,
    )


@pytest.mark.parametrize("procedure", ["paper", "rounds"])
def test_both_procedures_recover_and_confirm_a_simulated_rig(street, procedure):
    settings = replace(load_settings("walkley"), procedure=procedure, frames=6)
    result = calibrate_recording(
        perturb_rig(street, 1, 15), ExactFlow.make_matchers(street), settings
    )
    assert result.trusted
    assert_near(result.rig.require_poses(), street.rig.require_calibrated_poses(), 0.001, 0.005)


@pytest.mark.parametrize("name", ["plumb_bob", "fisheye"])
def test_cmrnext_gets_a_rectified_view_of_a_real_lens(name):
    recording = simulate(Rig({"a": mounted(LENSES[name], (0.3, 0, -0.2))}), frames=2)
    cascade = [
        replace(matcher, truth=recording.rig.require_calibrated_poses()["a"])
        for matcher in ExactFlow.make_matchers(recording)
    ]
    result = calibrate_recording(perturb_rig(recording, 0.5, 10), cascade, Settings())
    assert_near(result.rig.require_poses(), recording.rig.require_calibrated_poses(), 0.001, 0.005)


def test_the_papers_procedure_in_batches_with_an_abandoned_frame(street):
    batch_sizes = []

    class BatchedExactFlow(ExactFlow):
        capabilities = MatcherCapabilities(max_batch_pixels=4 * 512 * 224)

        def match_batch(self, views, guesses, cache):
            batch_sizes.append(len(views))
            results = map(self.match, views, guesses, strict=True)
            return [m[:0] if view.frame == 1 else m for view, m in zip(views, results, strict=True)]

    cascade = [BatchedExactFlow(matcher.truth) for matcher in ExactFlow.make_matchers(street)[:2]]
    fits = run_paper_procedure(perturb_rig(street, 1, 15), cascade)
    assert batch_sizes == [4, 3, 4, 3, 4, 4, 4, 4, 2, 2, 2, 2]
    assert all({*fit.matches.frame.tolist()} == {*range(10)} - {1} for fit in fits.values())
    assert_near(
        {n: f.camera_from_lidar for n, f in fits.items()},
        street.rig.require_calibrated_poses(),
        0.001,
        0.005,
    )
