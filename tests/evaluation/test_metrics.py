import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed

from calibnet.evaluation.metrics import InterCameraError, PoseError
from calibnet.evaluation.perturbations import sample_starts
from calibnet.geometry import poses

TRUTH = poses.exp(torch.tensor([1.2, -1.2, 1.2, 0.1, -0.3, 0.2], dtype=torch.float64))


def make_displaced_pose(metres, degrees):
    return poses.displaced(
        TRUTH, TRUTH.new_tensor([degrees, 0, 0]), TRUTH.new_tensor([0, metres, 0])
    )


def compute_values(metric):
    return {key: value.item() for key, value in metric.compute().items()}


@pytest.mark.parametrize(
    ("frames", "cm", "degrees"), [(4541, 142.44, 19.58), (290, 145.22, 19.52), (720, 143.40, 19.67)]
)
def test_the_starts_have_cmrnexts_published_medians(frames, cm, degrees):
    metric = PoseError()
    metric.update(sample_starts(TRUTH, frames, 1.5, 20), TRUTH)
    actual = compute_values(metric)
    assert (round(100 * actual["et_m"], 2), round(actual["er_deg"], 2)) == (cm, degrees)


def test_starts_keep_to_their_ranges_and_streams_differ():
    starts = sample_starts(TRUTH, 2000, 1.5, 20, (0, 1, 0))
    offsets = (TRUTH @ poses.inverse(starts))[:, :3, 3]
    np.testing.assert_allclose(offsets.aminmax(dim=0), [[-1.5] * 3, [1.5, 1, 1.5]], atol=0.02)
    assert not torch.allclose(starts[0], sample_starts(TRUTH, 1, 1.5, 20, (0, 0, 1))[0])
    torch.testing.assert_close(starts[:3], sample_starts(TRUTH, 3, 1.5, 20, (0, 1, 0)))


def test_failures_are_counted():
    metric = PoseError()
    metric.update(
        torch.stack(
            [
                make_displaced_pose(0.01, 0.1),
                make_displaced_pose(0.02, 0.7),
                make_displaced_pose(0.05, 0.2),
            ]
        ),
        TRUTH,
    )
    metric.update(torch.full((2, 4, 4), math.nan, dtype=torch.float64), TRUTH)
    expected = {"et_m": 0.05, "er_deg": 0.7, "success_rate": 0.4, "failed": 2, "count": 5}
    assert compute_values(metric) == pytest.approx(expected)


def test_an_error_common_to_the_rig_is_none_between_its_cameras():
    truth = torch.stack([TRUTH, make_displaced_pose(0.5, 30), make_displaced_pose(-0.5, 60)])
    metric = InterCameraError()
    metric.update(truth @ make_displaced_pose(1, 10), truth)
    assert compute_values(metric) == pytest.approx(
        {"et_m": 0, "er_deg": 0, "success_rate": 1, "failed": 0, "count": 3}, abs=1e-9
    )
    metric.reset()
    metric.update(
        torch.stack([TRUTH, make_displaced_pose(0.3, 0)]),
        torch.stack([TRUTH, make_displaced_pose(0.5, 0)]),
    )
    assert compute_values(metric)["et_m"] == pytest.approx(0.2)


def _process(rank, store, shares):
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    for errors in shares:
        metric = PoseError()
        for metres in errors[rank]:
            metric.update(make_displaced_pose(metres, 0), TRUTH)
        expected = {"et_m": 0.04, "er_deg": 0, "success_rate": 0.6, "failed": 1, "count": 5}
        assert compute_values(metric) == pytest.approx(expected, abs=1e-6)
    torch.distributed.destroy_process_group()


def test_two_processes_with_unequal_shares_give_the_global_median(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
    shares = [([0.01], [0.02, 0.04, 0.3, math.nan]), ([], [0.01, 0.02, 0.04, 0.3, math.nan])]
    torch.multiprocessing.spawn(_process, ((tmp_path / "store").as_uri(), shares), nprocs=2)
