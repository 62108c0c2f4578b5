"""Decoding the next frame while the current one is processed."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise


def map_with_prefetch[Item, Loaded](
    load: Callable[[Item], Loaded], items: Iterable[Item]
) -> Iterator[Loaded]:
    """Like `map`, one item ahead. There is one thread, so a reader is never entered twice."""
    with ThreadPoolExecutor(1) as pool:
        futures = (pool.submit(load, item) for item in items)
        for current, _ in pairwise(chain(futures, [None])):
            assert current
            yield current.result()
