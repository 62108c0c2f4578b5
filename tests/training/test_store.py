import time
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from calibnet import InputError
from calibnet.training.data.crops import CropSettings
from calibnet.training.data.recordings import LabelledRecording
from calibnet.training.data.simulated import find_photos
from calibnet.training.data.store import ExampleStore

CROPS = CropSettings(32, 32, shift_px=4, points=8)


def make_flat_recording(street, grey_level, share=1.0):
    """Return one frame of one camera, whose image is uniform and so identifies the recording."""
    image = torch.full((3, 224, 512), grey_level, dtype=torch.uint8)
    frame = replace(street.frames[0], images={"front": lambda: image})
    recording = replace(street, rig=street.rig.select_cameras(["front"]), frames=[frame])
    return LabelledRecording(recording, share)


class FakeSimulator:
    """Gives white images, and fails at index 2."""

    def __init__(self, street):
        self.street = street

    def open(self, index):
        if index == 2:
            raise InputError("rig 2 is damaged")
        return make_flat_recording(self.street, 255)


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr("calibnet.training.data.crops.augment_images", lambda images, _: images)
    store = ExampleStore(CROPS, torch.device("cpu"))
    yield store
    store.close()


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_batches_follow_the_shares_and_rigs_arrive_in_the_background(street, store):
    real = [make_flat_recording(street, 0, share=3), make_flat_recording(street, 102)]
    store.load(real, FakeSimulator(street), range(2), initial_rig_count=1, worker_count=0)
    wait_until(lambda: len(store.simulated) == 2)
    grey_levels = store.sample_crops(200, 0.2, np.random.default_rng(0)).image.mean((1, 2, 3))
    fractions = [
        float(((grey_levels - level).abs() < 0.01).float().mean()) for level in (0, 0.4, 1)
    ]
    assert fractions == pytest.approx([0.6, 0.2, 0.2], abs=0.08)


def test_an_error_in_the_background_reaches_the_training_loop(street, store):
    store.load([], FakeSimulator(street), range(3), initial_rig_count=1, worker_count=0)
    with pytest.raises(InputError, match="rig 2 is damaged"):
        wait_until(lambda: not store.sample_crops(2, 0.5, np.random.default_rng(0)))


def test_photos_are_found_in_directories(tmp_path):
    (tmp_path / "nested").mkdir()
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="holds no JPEG or PNG"):
        find_photos([str(tmp_path)])
    cv2.imwrite(str(tmp_path / "nested" / "wall.png"), np.zeros((4, 4), np.uint8))
    assert find_photos([str(tmp_path)]) == (tmp_path / "nested" / "wall.png",)
