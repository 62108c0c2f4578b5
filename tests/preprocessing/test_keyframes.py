from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from calibnet import Rig, Scan
from calibnet.preprocessing.keyframes import select_keyframes, select_rig_keyframes
from calibnet.recordings.recording import Frame, Recording


def make_scan(index):
    """Return points in fixed directions, at ranges that are unique to the index."""
    directions = torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
    return Scan(
        directions * torch.randn(300, 1, generator=torch.Generator().manual_seed(index)).exp()
    )


def select_indices(street, has_image, frame_count=1000):
    frames = [
        Frame(
            str(i), partial(make_scan, i), {n: None for n in street.rig.cameras if has_image(i, n)}
        )
        for i in range(frame_count)
    ]
    recording = Recording("drive", Rig(street.rig.cameras), frames)
    keyframes = select_rig_keyframes(recording, 30, make_scan)
    for name, indices in keyframes.indices_by_camera.items():
        assert all(has_image(index, name) and index in keyframes.scans for index in indices)
    return [set(indices) for indices in keyframes.indices_by_camera.values()]


@pytest.mark.parametrize("drop_rate", [0.01, 0.05, 0.3])
def test_cameras_with_dropped_images_share_all_keyframes(street, drop_rate):
    is_dropped = np.random.default_rng(0).random((1000, 2)) < drop_rate
    front, left = select_indices(street, lambda i, name: not is_dropped[i, int(name == "left")])
    assert len(front & left) == 30
    assert np.diff(sorted(front)).max() < 60


def test_a_camera_that_stops_keeps_its_frame_count_and_the_other_its_range(street):
    front, left = select_indices(street, lambda i, name: name == "front" or i < 400)
    assert (len(front), len(left), len(front & left)) == (30, 30, 12)
    assert max(front) > 950


def test_cameras_that_never_share_a_frame(street):
    front, left = select_indices(street, lambda i, name: i % 2 == (name == "left"))
    assert (len(front), len(left)) == (30, 30)


def test_a_short_recording_is_used_whole(street):
    front, left = select_indices(street, lambda i, name: name == "front" or i != 3, 10)
    assert (front, left) == (set(range(10)), set(range(10)) - {3})


def test_keyframes_come_from_where_the_rig_moves(street):
    viewpoints, loaded_indices = [0] * 700 + list(range(1, 9)) + [9] * 292, []

    def load_scan(index):
        loaded_indices.append(index)
        return None if index == 703 else replace(street.frames[viewpoints[index]].scan())

    indices = list(select_keyframes(range(1000), 8, load_scan))
    assert len({viewpoints[index] for index in indices}) == len(indices) == 8
    assert len(loaded_indices) < 45
    assert [*select_keyframes(range(10), 3, lambda i: street.frames[i].scan())] == [1, 5, 8]
