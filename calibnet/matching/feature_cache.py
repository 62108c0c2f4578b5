"""A bounded cache for values that are derived from an image or a scan."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from torch import Tensor


@dataclass
class _Entries:
    """The values that belong to one source tensor."""

    source: weakref.ref[Tensor]
    values: dict[Hashable, Any] = field(default_factory=dict)
    byte_count: int = 0


class FeatureCache:
    """Holds at most `max_bytes`. A value is released when its source tensor is.

    A full cache admits nothing, and evicts nothing: calibration visits its frames cyclically, so
    least-recently-used eviction would never produce a hit.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: dict[int, _Entries] = {}
        self._approximations: dict[tuple[int, Hashable], Any] | None = None

    @property
    def byte_count(self) -> int:
        return sum(entries.byte_count for entries in list(self._entries.values()))

    def get_or_compute[Value](
        self, source: Tensor, key: Hashable, compute: Callable[[], Value]
    ) -> Value:
        """Return `compute()`, which must depend only on `source` and `key`."""
        return self.get_or_compute_batch([source], key, lambda _: [compute()])[0]

    def get_or_compute_batch[Value](
        self,
        sources: Sequence[Tensor],
        key: Hashable,
        compute: Callable[[list[int]], Sequence[Value]],
    ) -> list[Value]:
        """Return one value per source. `compute` gets the indices of those that are not cached."""
        values = {
            index: entries.values[key]
            for index, source in enumerate(sources)
            if (entries := self._entries.get(id(source))) and key in entries.values
        }
        if missing_indices := [index for index in range(len(sources)) if index not in values]:
            for index, value in zip(missing_indices, compute(missing_indices), strict=True):
                values[index] = value
                self._store(sources[index], key, value)
        return [values[index] for index in range(len(sources))]

    @property
    def allows_approximations(self) -> bool:
        """Whether a matcher may reuse what depends slightly on the pose, and skip sparse rows."""
        return self._approximations is not None

    @contextmanager
    def allow_approximations(self) -> Iterator[None]:
        """The values of `get_or_update_batch` end with the context, so runs stay independent."""
        self._approximations = {}
        try:
            yield
        finally:
            self._approximations.clear()
            self._approximations = None

    def get_or_update_batch[Value](
        self,
        sources: Sequence[Tensor],
        key: Hashable,
        compute: Callable[[list[int]], Sequence[Value]],
        is_usable: Callable[[int, Value], bool],
    ) -> list[Value]:
        """Like `get_or_compute_batch`, but a source's last value counts only if it `is_usable`.

        This is for small values that depend slightly on the pose. They do not count towards
        `max_bytes`. Both functions get indices into `sources`.
        """
        if (stored := self._approximations) is None:
            return list(compute(list(range(len(sources)))))
        keys = [(id(source), key) for source in sources]
        values = {
            i: stored[k] for i, k in enumerate(keys) if k in stored and is_usable(i, stored[k])
        }
        if missing_indices := [index for index in range(len(sources)) if index not in values]:
            for index, value in zip(missing_indices, compute(missing_indices), strict=True):
                if keys[index] not in stored:
                    weakref.finalize(sources[index], stored.pop, keys[index], None)
                values[index] = stored[keys[index]] = value
        return [values[index] for index in range(len(sources))]

    def discard_approximations(self, sources: Iterable[Tensor]) -> None:
        """Make `get_or_update_batch` compute again, also for a source's cached rotations."""
        stored, source_ids = self._approximations or {}, set(map(id, sources))
        for entries in filter(None, map(self._entries.get, list(source_ids))):
            source_ids.update(map(id, entries.values.values()))
        for key in list(stored):
            if key[0] in source_ids:
                stored.pop(key, None)

    def clear(self) -> None:
        """Release the values of `get_or_compute`."""
        self._entries.clear()

    def _store(self, source: Tensor, key: Hashable, value: object) -> None:
        size = _count_bytes(value)
        if self.byte_count + size > self.max_bytes:
            return
        source_id, cache_reference = id(source), weakref.ref(self)

        def release_entries(_: object) -> None:
            if cache := cache_reference():
                cache._entries.pop(source_id, None)

        entries = self._entries.setdefault(
            source_id, _Entries(weakref.ref(source, release_entries))
        )
        entries.values[key] = value
        entries.byte_count += size


def _count_bytes(value: object) -> int:
    """Return the size of the tensors and arrays in nested tuples, lists and dataclasses."""
    if is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, tuple | list):
        return sum(map(_count_bytes, value))
    return getattr(value, "nbytes", 0)
