import threading
from dataclasses import replace

import pytest
import torch

import calibnet
from calibnet.parallel import map_in_threads
from tests.helpers import assert_near, perturb_rig


@pytest.fixture
def four_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(thread_count)


def test_workers_divide_the_threads_and_keep_the_order(four_threads):
    barrier, reports = threading.Barrier(2, timeout=30), []

    def run_task(item):
        barrier.wait()  # raises unless both tasks run at once
        return item, torch.get_num_threads(), torch.is_grad_enabled()

    def report_progress(*arguments):
        reports.append((*arguments, threading.current_thread()))

    with torch.no_grad():
        results = map_in_threads(run_task, "ab", "task", report_progress)
    assert results == [("a", 2, False), ("b", 2, False)]
    assert reports == [("task", completed, 2, threading.current_thread()) for completed in range(3)]
    assert torch.get_num_threads() == 4


def test_a_task_that_is_not_thread_safe_stays_in_the_calling_thread(four_threads):
    threads = map_in_threads(lambda _: threading.current_thread(), range(3), is_thread_safe=False)
    assert threads == [threading.current_thread()] * 3


def test_an_error_reaches_the_caller_and_restores_the_thread_count(four_threads):
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda item: 1 / item, [1, 0, 2])
    assert torch.get_num_threads() == 4


def test_the_thread_count_does_not_change_a_calibration(street, four_threads):
    recording = perturb_rig(replace(street, frames=street.frames[:4]), 0.3, 5)
    threaded = calibnet.calibrate(recording).rig.get_poses()
    torch.set_num_threads(1)
    assert_near(threaded, calibnet.calibrate(recording).rig.get_poses(), 0.001, 0.005)
