import calibnet
from calibnet.geometry import poses
from tests.helpers import perturb_rig, select_camera


def test_the_simulation_weights_calibrate_an_unseen_street(street):
    start = perturb_rig(select_camera(street, "front"), 0.3, 5)
    result = calibnet.calibrate(start, settings=calibnet.Settings(weights=("simulation",)))
    expected = street.rig.require_calibrated_poses()["front"]
    error_m, error_deg = poses.distance(result.rig.get_poses()["front"], expected)
    assert error_m < 0.03
    assert error_deg < 0.15
