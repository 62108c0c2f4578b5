"""The solver's unknowns: named parameter blocks, and their layout in one state vector."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calibnet.errors import InputError
from calibnet.geometry import poses
from calibnet.geometry.motion import LEVER_ARM_M

POSE_DOF = 6
_POSE_ENTRY_COUNT = 16


@dataclass(frozen=True)
class Prior:
    """A Gaussian prior on one block."""

    mean: Tensor
    """Shaped like the block's value."""
    information: Tensor
    """(D, D) inverse covariance. For a pose it is over a twist [ω, t] in the sensor's axes."""


@dataclass(frozen=True)
class ParameterBlock:
    """A sensor's pose, or a vector such as a time offset. Terms refer to it by name.

    Sensors share a block by using the same name.
    """

    name: str
    value: Tensor
    """The initial value: a (4, 4) `sensor_from_lidar` pose, or a (D,) vector."""
    is_fixed: bool = False
    prior: Prior | None = None
    metres_per_unit: float = 1.0
    """For a vector: how far a unit change moves a typical point, for the convergence test."""

    @property
    def is_pose(self) -> bool:
        return self.value.ndim == 2

    @property
    def dof(self) -> int:
        return POSE_DOF if self.is_pose else len(self.value)


@dataclass(frozen=True)
class State:
    """The values of all blocks. A step has one entry per column of the `BlockLayout`."""

    values: Tensor
    """Float64: the entries of each pose, followed by the vector blocks."""
    pose_count: int

    @property
    def poses(self) -> Tensor:
        """(P, 4, 4)."""
        return self.values[: _POSE_ENTRY_COUNT * self.pose_count].view(-1, 4, 4)

    @property
    def vector(self) -> Tensor:
        """(V,) all vector blocks, concatenated."""
        return self.values[_POSE_ENTRY_COUNT * self.pose_count :]

    def retract(self, step: Tensor) -> State:
        """Apply a step: T ← exp([ω, t])·T for each pose, to the second order, and addition."""
        pose_dof = POSE_DOF * self.pose_count
        values = poses.apply_twists(step[:pose_dof].view(-1, POSE_DOF), self.poses).flatten()
        if len(step) > pose_dof:
            values = torch.cat([values, self.vector + step[pose_dof:]])
        return State(values, self.pose_count)


class BlockLayout:
    """Assigns columns to blocks: six to each pose, and then one to each vector entry."""

    def __init__(self, blocks: Sequence[ParameterBlock], device: torch.device) -> None:
        ordered_blocks = sorted(blocks, key=lambda block: not block.is_pose)
        self.blocks = {block.name: block for block in ordered_blocks}
        if len(self.blocks) != len(blocks):
            raise InputError("two parameter blocks have the same name; list a shared block once")
        self.device = device
        self.pose_count = sum(block.is_pose for block in blocks)
        self.pose_dof = POSE_DOF * self.pose_count
        self._columns: dict[str, range] = {}
        scales: list[float] = []
        block_indices: list[int] = []
        for index, block in enumerate(ordered_blocks):
            self._columns[block.name] = range(len(scales), len(scales) + block.dof)
            if block.is_pose:
                scales += [LEVER_ARM_M] * 3 + [1.0] * 3
            else:
                scales += [block.metres_per_unit] * block.dof
            block_indices += [index] * block.dof
        self.dof = len(scales)
        self._metres_per_unit = torch.tensor(scales, dtype=torch.float64, device=device)
        self.block_index_of_column = self.make_indices(block_indices)

    def get_columns(self, names: Iterable[str]) -> list[int]:
        try:
            return [column for name in names for column in self._columns[name]]
        except KeyError as error:
            raise InputError(f"a term names the block {error}, which was not given") from error

    def get_pose_index(self, name: str) -> int:
        return self.get_columns([name])[0] // POSE_DOF

    def get_value(self, state: State, name: str) -> Tensor:
        if self.blocks[name].is_pose:
            return state.poses[self.get_pose_index(name)]
        columns = self._columns[name]
        return state.vector[columns.start - self.pose_dof : columns.stop - self.pose_dof]

    def get_values(self, state: State) -> dict[str, Tensor]:
        sizes = [block.dof for block in self.blocks.values() if not block.is_pose]
        values = [*state.poses.unbind(), *(state.vector.split(sizes) if sizes else ())]
        return dict(zip(self.blocks, values, strict=True))

    def make_indices(self, indices: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(indices, dtype=torch.long, device=self.device)

    def make_initial_state(self) -> State:
        """Return the blocks' values, differentiable with respect to them."""
        values = [
            block.value.to(self.device, torch.float64).flatten() for block in self.blocks.values()
        ]
        return State(torch.cat(values), self.pose_count)

    def make_fixed_value_mask(self) -> Tensor:
        """Return the mask of the entries of `State.values` that belong to fixed blocks."""
        flags = [b.is_fixed for b in self.blocks.values() for _ in range(b.value.numel())]
        return torch.tensor(flags, device=self.device)

    def measure_step(self, step: Tensor) -> Tensor:
        """Return, for each block in order, how far a step moves a typical point, in metres."""
        squares = (step * self._metres_per_unit).square()
        totals = step.new_zeros(len(self.blocks)).index_add_(0, self.block_index_of_column, squares)
        return totals.sqrt()
