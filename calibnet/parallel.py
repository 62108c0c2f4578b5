"""Running independent tasks on the CPU threads that torch is allowed to use."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from calibnet.progress import Progress, ignore_progress, track_progress


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    task: str = "",
    progress: Progress = ignore_progress,
    is_thread_safe: bool = True,
) -> list[Result]:
    """Return the results in order. Progress is reported from the calling thread.

    The tensors of one frame are too small for torch's own parallelism, so its threads are divided
    among the workers. A nested call divides its worker's share.
    """
    thread_count, is_grad_enabled = torch.get_num_threads(), torch.is_grad_enabled()
    worker_count = min(thread_count, len(items))
    if worker_count < 2 or not is_thread_safe:
        return [function(item) for item in track_progress(items, task, progress)]

    def initialize_worker() -> None:
        torch.get_num_threads()  # its first call in a thread would undo `set_num_threads`
        torch.set_num_threads(thread_count // worker_count)
        torch.set_grad_enabled(is_grad_enabled)

    pool = ThreadPoolExecutor(worker_count, initializer=initialize_worker)
    try:
        futures = [pool.submit(function, item) for item in items]
        return [future.result() for future in track_progress(futures, task, progress)]
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # it is also the default of threads that start later
