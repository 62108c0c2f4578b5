"""The robust bundle adjustment over named blocks: solve, reject outliers, and solve again."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from calibnet.adjustment.blocks import POSE_DOF, BlockLayout, ParameterBlock, State
from calibnet.adjustment.gaussian_factors import GaussianTerm, make_block_priors, make_paper_priors
from calibnet.adjustment.layer import CONVERGED_STEP_M, attach_gradients, minimize_problem
from calibnet.adjustment.objective import HessianMode, Term
from calibnet.adjustment.problem import Linearization, Problem
from calibnet.adjustment.reprojection import ReprojectionTerm
from calibnet.adjustment.reprojection_chunks import split_into_chunks
from calibnet.adjustment.sensor_model import CameraObservations
from calibnet.allocator import raise_mmap_threshold
from calibnet.errors import InputError
from calibnet.geometry.motion import LEVER_ARM_M
from calibnet.settings import AdjustmentSettings

MIN_MATCH_COUNT = 6
"""A pose with fewer matches keeps its initial value."""
_DEFAULT_TOLERANCES_M = {torch.float32: 5e-4, torch.float64: 1e-6}
_WARM_START_SAMPLE_SIZE = 1024
"""Matches per camera in the first iterations of a large problem."""
_WARM_START_MIN_MATCH_COUNT = 12 * _WARM_START_SAMPLE_SIZE
_WARM_START_TOLERANCE_M = 0.02
_MIN_EIGENVALUE_RATIO = 1e-6
"""A pose is degenerate if its Hessian's smallest eigenvalue over its largest is below this."""

GradientFault = Literal["degenerate", "indefinite", "unconverged"]


@dataclass(frozen=True)
class BlockSolution:
    values: Mapping[str, Tensor]
    """Float64, by block name."""
    converged: Tensor
    """(C,) whether the camera had enough matches, and all of its blocks converged."""
    inliers: list[Tensor]
    """Per camera, the (N,) mask of the matches in the last solve."""
    layout: BlockLayout
    hessian: Tensor
    """Approximate, over the columns of `layout`; zero for blocks that were not solved for."""
    cost: float
    """The objective of the last solve."""
    skipped: tuple[GradientFault | None, ...] = ()
    """If any input requires gradients: per camera, why its blocks have none, or else None."""


def solve_blocks(
    blocks: Sequence[ParameterBlock],
    cameras: Sequence[CameraObservations],
    settings: AdjustmentSettings,
    inliers: Sequence[Tensor] | None = None,
) -> BlockSolution:
    """Minimize the reprojection error, the blocks' priors and the paper's priors.

    It runs on the matches' device and in their precision. `inliers` replace the gate's choice.
    The values are differentiable with respect to every input tensor.
    """
    points = cameras[0].matches.points
    if points.dtype not in _DEFAULT_TOLERANCES_M:
        raise InputError(f"give the matches in float32 or float64, not {points.dtype}")
    if inliers is not None and list(map(len, inliers)) != [len(c.matches) for c in cameras]:
        raise InputError("give inliers as one mask for each camera, with one entry per match")
    raise_mmap_threshold()
    with torch.autocast(points.device.type, enabled=False):
        tolerance_m = settings.tolerance_m or _DEFAULT_TOLERANCES_M[points.dtype]
        return _Solver(BlockLayout(blocks, points.device), cameras, settings).run(
            tolerance_m, inliers
        )


@dataclass(frozen=True)
class _Outcome:
    problem: Problem
    minimum: Linearization
    state: State
    """After the minimum's remaining step."""
    inliers: list[Tensor]
    has_matches: list[bool]
    """By camera."""
    has_converged: list[bool]
    """By block."""


class _Solver:
    def __init__(
        self,
        layout: BlockLayout,
        cameras: Sequence[CameraObservations],
        settings: AdjustmentSettings,
    ) -> None:
        self.layout, self.cameras, self.settings = layout, cameras, settings
        self.initial_state = layout.make_initial_state()
        if not self.initial_state.values.isfinite().all():
            raise InputError("the first estimates hold NaN or infinite values; give finite ones")
        self._priors: dict[tuple[str, ...], list[Term]] = {}

    def run(self, tolerance_m: float, given_inliers: Sequence[Tensor] | None) -> BlockSolution:
        layout, inputs = self.layout, self._list_differentiable_inputs()
        # Inference mode makes each of the many small operations cheaper.
        with nullcontext() if inputs else torch.inference_mode():
            outcome = self._solve_twice(tolerance_m, given_inliers)
        problem, minimum, state = outcome.problem, outcome.minimum, outcome.state
        has_matches, has_converged = outcome.has_matches, outcome.has_converged
        state = State(state.values.clone(), layout.pose_count)
        inliers = [mask.clone() for mask in outcome.inliers]

        hessian = problem.expand_hessian(minimum.cholesky_factor @ minimum.cholesky_factor.T)
        block_converged = dict(zip(layout.blocks, has_converged, strict=True))
        is_stationary = [all(map(block_converged.get, c.block_names)) for c in self.cameras]
        faults: list[GradientFault | None] = []
        if inputs:
            faults = self._find_faults(hessian, has_matches, is_stationary)
            state, faults = self._attach_gradients(problem, state, has_matches, faults, inputs)
        converged = [
            stationary and (matched or self._is_pose_fixed(camera))
            for camera, matched, stationary in zip(
                self.cameras, has_matches, is_stationary, strict=True
            )
        ]
        return BlockSolution(
            values=layout.get_values(state),
            converged=torch.tensor(converged, device=layout.device),
            inliers=inliers,
            layout=layout,
            hessian=hessian,
            cost=2 * minimum.cost,
            skipped=tuple(faults),
        )

    def _solve_twice(self, tolerance_m: float, given_inliers: Sequence[Tensor] | None) -> _Outcome:
        """The second solve follows the gate, if there is one."""
        layout, gate_px = self.layout, self.settings.gate_px
        state = State(self.initial_state.values.detach(), layout.pose_count)
        term = self._make_term(self.cameras, state)
        state, mode = self._warm_start(state)
        for solve_index in range(1 if gate_px is None and given_inliers is None else 2):
            if solve_index and given_inliers is not None:
                term, mode = term.select_inliers(given_inliers), HessianMode.AVERAGED
            elif solve_index:
                term, mode = term.reject_outliers(state, gate_px), HessianMode.AVERAGED
            inliers = term.get_inlier_masks()
            has_matches = self._find_cameras_with_matches(inliers)
            problem = self._make_problem(term, has_matches)
            minimum = self._minimize(problem, state, tolerance_m, mode)
            # The remaining step is already computed, and gains about two digits.
            last_step, has_converged = minimum.step, [True] * len(layout.blocks)
            if not minimum.step_m < CONVERGED_STEP_M:
                is_short = layout.measure_step(last_step) < CONVERGED_STEP_M
                last_step = torch.where(is_short[layout.block_index_of_column], last_step, 0)
                has_converged = is_short.tolist()
            state = minimum.state.retract(last_step)
        return _Outcome(problem, minimum, state, inliers, has_matches, has_converged)

    def _make_term(self, cameras: Sequence[CameraObservations], state: State) -> ReprojectionTerm:
        matches = split_into_chunks(self.layout, cameras)
        return ReprojectionTerm(matches, self.settings.cauchy_scale_px).reject_outliers(state, None)

    def _warm_start(self, start: State) -> tuple[State, HessianMode]:
        """Take a large problem's first steps on a sample of its matches."""
        counts = [len(camera.matches) for camera in self.cameras]
        if sum(counts) < _WARM_START_MIN_MATCH_COUNT * len(counts):
            return start, HessianMode.REWEIGHTED
        strides = [count // _WARM_START_SAMPLE_SIZE + 1 for count in counts]
        with torch.no_grad():
            samples = list(map(CameraObservations.subsample, self.cameras, strides, strict=True))
            term = self._make_term(samples, start)
        problem = self._make_problem(term, self._find_cameras_with_matches(term.get_inlier_masks()))
        minimum = self._minimize(problem, start, _WARM_START_TOLERANCE_M, HessianMode.REWEIGHTED)
        if minimum.step_m < _WARM_START_TOLERANCE_M:
            return minimum.state.retract(minimum.step), HessianMode.AVERAGED
        return start, HessianMode.REWEIGHTED

    def _find_cameras_with_matches(self, inliers: Sequence[Tensor]) -> list[bool]:
        """Cameras that share a pose block pool their matches."""
        counts = torch.stack([mask.count_nonzero() for mask in inliers]).tolist()
        totals: Counter[str] = Counter()
        for camera, count in zip(self.cameras, counts, strict=True):
            totals[camera.pose_block] += count
        return [totals[camera.pose_block] >= MIN_MATCH_COUNT for camera in self.cameras]

    def _is_pose_fixed(self, camera: CameraObservations) -> bool:
        return self.layout.blocks[camera.pose_block].is_fixed

    def _get_free_columns(self, is_camera_active: Sequence[bool]) -> Tensor:
        """Return the columns of the blocks that are not fixed and that an active camera uses."""
        used_names = {
            name
            for camera, is_active in zip(self.cameras, is_camera_active, strict=True)
            if is_active
            for name in camera.block_names
        }
        names = [n for n, b in self.layout.blocks.items() if n in used_names and not b.is_fixed]
        return self.layout.make_indices(self.layout.get_columns(names))

    def _make_problem(self, term: ReprojectionTerm, has_matches: Sequence[bool]) -> Problem:
        located_poses = {
            camera.pose_block: None
            for camera, matched in zip(self.cameras, has_matches, strict=True)
            if matched or self._is_pose_fixed(camera)
        }
        if (names := tuple(located_poses)) not in self._priors:
            self._priors[names] = list(self._make_priors(names))
        terms = [term, *self._priors[names]]
        return Problem(self.layout, terms, self._get_free_columns(has_matches))

    def _make_priors(self, pose_names: Sequence[str]) -> Iterator[Term]:
        layout = self.layout
        weights = self.settings.pose_prior, self.settings.relative_prior
        if any(weights) and pose_names:
            estimates = self.initial_state.poses[[layout.get_pose_index(n) for n in pose_names]]
            yield GaussianTerm(layout, make_paper_priors(pose_names, estimates, *weights))
        for factors in make_block_priors(layout.blocks.values()):
            yield GaussianTerm(layout, factors)

    def _minimize(
        self, problem: Problem, start: State, tolerance_m: float, mode: HessianMode
    ) -> Linearization:
        with torch.inference_mode():
            return minimize_problem(problem, start, self.settings.max_iterations, tolerance_m, mode)

    def _list_differentiable_inputs(self) -> list[Tensor]:
        if not torch.is_grad_enabled():
            return []
        inputs = [self.initial_state.values]
        for block in self.layout.blocks.values():
            inputs += [block.prior.mean, block.prior.information] if block.prior else []
        for camera in self.cameras:
            inputs += [camera.lens.parameters] if camera.lens.has_tensor_parameters else []
            inputs += vars(camera.matches).values()
            inputs += [*camera.point_jacobians.values(), *camera.lens_jacobians.values()]
        return [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]

    def _find_faults(
        self, hessian: Tensor, has_matches: Sequence[bool], is_stationary: Sequence[bool]
    ) -> list[GradientFault | None]:
        pose_count, pose_dof = self.layout.pose_count, self.layout.pose_dof
        pose_hessian = hessian[:pose_dof, :pose_dof].reshape((pose_count, POSE_DOF) * 2)
        diagonal_blocks = pose_hessian.diagonal(dim1=0, dim2=2).movedim(-1, 0)
        scale = hessian.new_tensor([1 / LEVER_ARM_M] * 3 + [1] * 3)
        scaled_blocks = (scale[:, None] * diagonal_blocks * scale).nan_to_num(0, 0, 0)
        eigenvalues = torch.linalg.eigvalsh(scaled_blocks)
        is_regular = (eigenvalues[:, 0] > _MIN_EIGENVALUE_RATIO * eigenvalues[:, -1]).tolist()
        faults: list[GradientFault | None] = []
        for index, camera in enumerate(self.cameras):
            pose_index = self.layout.get_pose_index(camera.pose_block)
            if not (self._is_pose_fixed(camera) or (has_matches[index] and is_regular[pose_index])):
                faults.append("degenerate")
            else:
                faults.append(None if is_stationary[index] else "unconverged")
        return faults

    def _attach_gradients(
        self,
        problem: Problem,
        minimum: State,
        has_matches: Sequence[bool],
        faults: list[GradientFault | None],
        inputs: Sequence[Tensor],
    ) -> tuple[State, list[GradientFault | None]]:
        """Differentiate the blocks of the cameras without a fault, holding the others constant."""
        layout = self.layout
        values = minimum.values.clone()
        values = torch.where(layout.make_fixed_value_mask(), self.initial_state.values, values)
        state = State(values, layout.pose_count)
        is_active = [matched and not f for matched, f in zip(has_matches, faults, strict=True)]
        if len(free_columns := self._get_free_columns(is_active)):
            if attached := attach_gradients(Problem(layout, problem.terms, free_columns), state):
                state = attached
            else:
                pairs = zip(is_active, faults, strict=True)
                faults = ["indefinite" if active else fault for active, fault in pairs]
        # Empty sums connect the result to every input, so that `backward` always works.
        zero = sum(tensor[:0].sum().to(values) for tensor in inputs)
        return State(state.values + zero, layout.pose_count), faults
