"""Progress reporting through a callback."""

from collections.abc import Callable, Iterator, Sequence

Progress = Callable[[str, int, int], None]
"""Called with a task's name, the completed step count and the total step count."""


def ignore_progress(task: str, completed: int, total: int) -> None:
    """The default, which shows nothing."""


def track_progress[Item](items: Sequence[Item], task: str, progress: Progress) -> Iterator[Item]:
    for completed, item in enumerate(items):
        progress(task, completed, len(items))
        yield item
    progress(task, len(items), len(items))
