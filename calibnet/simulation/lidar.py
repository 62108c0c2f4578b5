"""Simulated LiDAR scanners and their scan patterns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.rig import SweepStamp
from calibnet.simulation.textures import Floats

SCAN_PERIOD_S = 0.1
_PRISM_STEPS_RAD = (0.019, -0.0122)
"""Rotation between two firings of the counter-rotating prisms that trace a rosette."""


@dataclass(frozen=True)
class Lidar:
    """A scanner with x forward, y left and z up. By default it spins clockwise."""

    beams: int = 64
    elevation_deg: tuple[float, float] = (-22.0, 12.0)
    """The lowest and the highest beam."""
    columns: int = 1800
    """Firings of each beam in one scan."""
    range_noise_m: float = 0.015
    max_range_m: float = 100.0
    intensity: bool = True
    """Whether its scans report intensities."""
    tilt_deg: tuple[float, float] = (0.0, 0.0)
    """Its roll and pitch on the level vehicle."""
    point_times: bool = True
    """Whether, on a drive, its scans report when each point was measured."""
    pattern: Literal["spinning", "solid_state", "non_repetitive"] = "spinning"
    """`solid_state` is a raster and `non_repetitive` a rosette, both centred on the x axis."""
    field_of_view_deg: float = 70.0
    """Horizontal field of view of the two forward patterns."""
    horizon_concentration: float = 0.0
    """From 0, for evenly spaced beams, to under 1, for beams that are dense near the horizon."""
    divergence_rad: tuple[float, float] = (0.0, 0.0)
    """Horizontal and vertical sigma of a beam's profile. It enlarges foreground objects."""
    dropout: float = 0.02
    """Probability that a firing has no return."""
    beam_range_bias_m: float = 0.0
    """Sigma of the range error that all points of one beam share."""
    intensity_noise: tuple[float, float] = (0.06, 0.1)
    """Relative sigma of each beam's gain, and of each point's intensity."""
    incidence_exponent: float = 0.25
    """Intensity is proportional to this power of the cosine of the angle of incidence."""
    range_exponent: float = 0.0
    """The reported intensity is divided by this power of the range."""
    start_deg: float = 180.0
    """The azimuth at which a spinning scanner's sweep starts, anticlockwise from x."""
    clockwise: bool = True
    """Its direction of rotation, seen from above."""
    stamp: SweepStamp = "forward"
    """The instant of the sweep that a scan's stamp refers to."""
    point_order: Literal["azimuth", "ring", "firing", "shuffled"] = "azimuth"
    """`azimuth` lists each beam anticlockwise from x, as KITTI does, and `ring` by time."""

    def compute_vehicle_from_lidar(self) -> Tensor:
        angles = torch.tensor([*self.tilt_deg, 0], dtype=torch.float64).deg2rad()
        return poses.rigid(poses.rotation_zyx(angles), angles.new_zeros(3))

    def compute_column_times_s(self) -> Tensor:
        """Return each column's time relative to the scan's stamp."""
        fraction = (torch.arange(self.columns) + 0.5) / self.columns
        sign = 1 if self.clockwise else -1
        if self.pattern != "spinning":
            middle = {"first_point": 0.5, "last_point": -0.5, "forward": 0.0}[self.stamp]
            return (middle + sign * (0.5 - fraction)) * SCAN_PERIOD_S
        start = self.start_deg / 360
        stamp_phase = {"first_point": 0, "last_point": 1, "forward": sign * start % 1}[self.stamp]
        return (sign * (start - fraction) % 1 - stamp_phase) * SCAN_PERIOD_S

    def order_returns(self, has_return: NDArray[np.bool_], rng: np.random.Generator) -> Tensor:
        """Return the permutation of a (beams, columns) grid's returns into `point_order`."""
        beams, columns = np.nonzero(has_return)
        if self.point_order == "shuffled":
            return torch.from_numpy(rng.permutation(len(beams)))
        if self.point_order == "azimuth":
            return torch.arange(len(beams))
        times_s = self.compute_column_times_s().numpy()[columns]
        keys = (beams, times_s) if self.point_order == "firing" else (times_s, beams)
        return torch.from_numpy(np.lexsort(keys))

    def sample_angles(
        self, rng: np.random.Generator
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return one scan's elevations and azimuths in radians; both broadcast to its grid."""
        field_of_view = np.radians(self.field_of_view_deg)
        if self.pattern == "non_repetitive":
            phases = rng.uniform(0, 2 * np.pi, (2, self.beams, 1))
            prism_angles = phases + np.outer(_PRISM_STEPS_RAD, np.arange(self.columns))[:, None]
            low, high = np.radians(self.elevation_deg)
            elevation = (low + high) / 2 + (high - low) / 2 * np.sin(prism_angles).mean(0)
            return elevation, field_of_view / 2 * np.cos(prism_angles).mean(0)
        column_positions = np.arange(self.columns) + rng.random((self.beams, 1))
        elevation = np.radians(self._compute_beam_elevations_deg())[:, None]
        if self.pattern == "solid_state":
            return elevation, field_of_view * (column_positions / self.columns - 0.5)
        return elevation, 2 * np.pi / self.columns * column_positions

    def _compute_beam_elevations_deg(self) -> NDArray[np.float64]:
        low, high = self.elevation_deg
        uniform = np.linspace(low, high, self.beams)
        if not self.horizon_concentration:
            return uniform
        extent = np.where(uniform < 0, low, high)
        cubic = uniform**3 / np.maximum(extent**2, 1e-12)
        return uniform + self.horizon_concentration * (cubic - uniform)


def compute_rays(elevation_rad: NDArray[np.float64], azimuth_rad: NDArray[np.float64]) -> Floats:
    """Return unit vectors, with the broadcast shape of the angles and a last axis of 3."""
    horizontal = np.cos(elevation_rad)
    x, y = horizontal * np.cos(azimuth_rad), horizontal * np.sin(azimuth_rad)
    return np.stack(np.broadcast_arrays(x, y, np.sin(elevation_rad)), -1, dtype=np.float32)
