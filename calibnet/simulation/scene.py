"""A scene, and its ray-cast images and scans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calibnet.geometry.lenses import Lens
from calibnet.recordings.recording import Scan
from calibnet.simulation.effects import Effects
from calibnet.simulation.lidar import Lidar, compute_rays
from calibnet.simulation.moving_objects import MovingObject, rotate_vectors
from calibnet.simulation.photos import PhotoTextures
from calibnet.simulation.ray_casting import Mesh, Rays
from calibnet.simulation.sensor import expose_image
from calibnet.simulation.shapes import Array, Shapes
from calibnet.simulation.textures import Floats, Pattern, Textures

__all__ = ["Lidar", "Scene"]

_LIDAR_FOOTPRINT_RAD = 0.002
_DIRT_TILE_M = 3.1
_LAMP_COUNT = 3
_MAX_GLASS_NORMAL_Z = 0.5


SensorPose = Tensor | Callable[[Tensor], Tensor]
"""`world_from_sensor`, or a function that gives it for (N,) times after the stamp."""


@dataclass(frozen=True)
class _Intersections:
    triangle: NDArray[np.int32]
    """(H, W), and -1 for a miss."""
    range_m: Floats
    is_moving: NDArray[np.bool_]
    object_poses: Array
    """x, y and heading of the object that each ray of `is_moving` hits."""


@dataclass(frozen=True)
class _Hits:
    """Intersections of an (H, W) grid of rays."""

    is_hit: NDArray[np.bool_]
    range_m: Floats
    direction: Floats
    position: Floats
    normal: Floats
    """Facing the ray."""
    incidence: Floats
    """Cosine of the angle between ray and normal."""
    albedo: Floats
    """Red, green, blue and LiDAR reflectivity."""


class Scene:
    def __init__(
        self,
        shapes: Shapes,
        outdoors: bool,
        thermal: bool = False,
        effects: Effects | None = None,
        moving_objects: Sequence[MovingObject] = (),
    ) -> None:
        """`thermal` gives other textures, and grey images of emission under a cold sky.

        `moving_objects` cast no shadows, and have no glass.
        """
        rng, groups = shapes.rng, [shapes, *(item.shapes for item in moving_objects)]
        materials = [material for group in groups for material in group.materials]
        solids = [solid for group in groups for solid in group.triangles]
        self._thermal, self._effects = thermal, effects or Effects()
        triangles = np.concatenate(solids, dtype=np.float32)
        group_ends = np.cumsum([sum(map(len, group.triangles)) for group in groups])
        self._mesh = Mesh(triangles[: group_ends[0]])
        self._moving_objects = list(zip(moving_objects, group_ends[:-1], strict=True))
        """Each with the index of its first triangle."""
        self._textures = Textures(rng, alternative=thermal)

        edges = triangles[:, 1:] - triangles[:, :1]
        normal = _normalize(np.cross(edges[:, 0], edges[:, 1]))
        tangent = _normalize(np.cross(np.array([0, 1e-3, 1]), normal))
        self._axes = np.stack([tangent, np.cross(normal, tangent), normal], 1)

        # Shapes that share a material object share one index.
        unique_materials = list({id(material): material for material in materials}.values())
        index_by_id = {id(material): index for index, material in enumerate(unique_materials)}
        self._material_index = np.repeat(
            [index_by_id[id(material)] for material in materials],
            [len(solid) for solid in solids],
        )
        self._pattern = np.array([m.pattern for m in unique_materials])
        self._tile_m = np.array([m.tile_m for m in unique_materials], np.float32)
        self._grain = np.array([m.grain for m in unique_materials], np.float32)
        self._albedos = np.array([m.albedos for m in unique_materials], np.float32)

        sun_direction = np.append(rng.normal(size=2), rng.uniform(0.5, 2))
        self._sun = _normalize(sun_direction.astype(np.float32))
        self._has_shadows = outdoors and rng.random() < 0.7
        self._sunlight = rng.uniform(1, 4) if self._has_shadows else rng.uniform(0.3, 1)
        self._sky = (rng.uniform(0.8, 4) * rng.uniform((0.5, 0.8, 1), 1.01)).astype(np.float32)
        if thermal:
            self._albedos[..., :3] = 1.1 - self._albedos[..., 3:]
            self._has_shadows, self._sunlight = False, 0.0
            self._sky = np.full(3, 0.02, np.float32)

        photos, material_count = self._effects.photos, len(unique_materials)
        self._photo_textures = PhotoTextures(photos, material_count, rng) if photos else None
        if self._effects.absorbing_fraction:
            self._albedos[rng.random(material_count) < self._effects.absorbing_fraction, :, 3] = 0
        self._lidar_mesh = self._mesh
        if self._effects.glass_fraction:
            is_glass = (rng.random(material_count) < self._effects.glass_fraction)[
                self._material_index
            ] & (np.abs(normal[:, 2]) < _MAX_GLASS_NORMAL_Z)
            # A triangle without an area is never hit, and keeps the others' indices.
            opaque = np.where(is_glass[:, None, None], triangles[:, :1], triangles)
            self._lidar_mesh = Mesh(opaque[: group_ends[0]])

    def render_image(
        self,
        lens: Lens,
        world_from_camera: SensorPose,
        rng: np.random.Generator,
        stamp_s: float = 0.0,
        readout_s: float = 0.0,
    ) -> Tensor:
        """Return a (3, H, W) uint8 RGB image.

        The middle row is exposed at `stamp_s`, and the last row `readout_s` after the first.
        """
        rays, lens_mask = _compute_pixel_rays(lens)
        row_count = lens.height if readout_s else 1
        times_s = readout_s * torch.linspace(-0.5, 0.5, row_count, dtype=torch.float64)
        row_poses = (
            world_from_camera(times_s) if callable(world_from_camera) else world_from_camera[None]
        )
        world_rays = _transform_rays(row_poses, rays, stamp_s + times_s.numpy(), axis=0)
        hits = self._shade_rays(world_rays, self._mesh, 1 / lens.focal_px)
        ambient = 0.6 + hits.normal @ np.array([0.1, 0.05, 0.25], np.float32)
        sky = self._compute_sky(hits.direction)
        if self._effects.night:
            lamplight = _compute_lamplight(hits, row_poses[0, :3, 3].numpy(), rng)
            light, sky = 0.03 * ambient[..., None] + lamplight, 0.002 * sky
        else:
            light = (ambient + self._sunlight * self._compute_sun_exposure(hits))[..., None]
        radiance = np.where(hits.is_hit[..., None], hits.albedo[..., :3] * light, sky)
        image = expose_image(radiance, lens_mask, self._effects, self._thermal, rng)
        return torch.from_numpy(image).permute(2, 0, 1)

    def render_scan(
        self,
        lidar: Lidar,
        world_from_lidar: SensorPose,
        rng: np.random.Generator,
        stamp_s: float = 0.0,
    ) -> Scan:
        """Return one scan. With a single pose, the whole scan is measured at `stamp_s`."""
        elevation, azimuth = lidar.sample_angles(rng)
        rays, times_s = compute_rays(elevation, azimuth), lidar.compute_column_times_s()
        if callable(world_from_lidar):
            column_poses, has_times = world_from_lidar(times_s.double()), lidar.point_times
        else:
            column_poses, has_times = world_from_lidar[None], False
        scene_times_s = stamp_s + times_s.double().numpy() * callable(world_from_lidar)
        world_rays = _transform_rays(column_poses, rays, scene_times_s, axis=1)
        hits = self._shade_rays(world_rays, self._lidar_mesh, _LIDAR_FOOTPRINT_RAD)
        shape, (beam_sigma, point_sigma) = hits.is_hit.shape, lidar.intensity_noise
        gain = rng.normal(1, beam_sigma, (lidar.beams, 1)) + rng.normal(0, point_sigma, shape)
        intensity = hits.albedo[..., 3] * hits.incidence**lidar.incidence_exponent * gain
        range_m = np.where(hits.is_hit, hits.range_m, np.float32(np.inf))

        # A beam whose edge meets a nearer surface reports that range, along its centre line.
        if any(lidar.divergence_rad):
            azimuth_offset = rng.normal(0, lidar.divergence_rad[0], shape)
            elevation_offset = rng.normal(0, lidar.divergence_rad[1], shape)
            for sign in (-1, 1):
                edge_rays = compute_rays(
                    elevation + sign * elevation_offset, azimuth + sign * azimuth_offset
                )
                edges = self._intersect(
                    _transform_rays(column_poses, edge_rays, scene_times_s, axis=1),
                    self._lidar_mesh,
                )
                triangle, edge_range_m = edges.triangle, edges.range_m
                is_nearer = (triangle >= 0) & (edge_range_m < 0.9 * range_m - 0.3)
                range_m[is_nearer] = edge_range_m[is_nearer]
                material = self._material_index[triangle[is_nearer]]
                intensity[is_nearer] = 0.5 * self._albedos[material, 0, 3] * gain[is_nearer]

        # Dark and distant surfaces return too little light.
        has_return = range_m < lidar.max_range_m * (2 * intensity).clip(0, 1) ** 0.4
        has_return &= rng.random(shape) > lidar.dropout
        measured_m = range_m + rng.normal(0, lidar.range_noise_m, shape)
        measured_m += rng.normal(0, lidar.beam_range_bias_m, (lidar.beams, 1))
        measured_m = measured_m[has_return]
        points = torch.from_numpy(rays[has_return] * measured_m[:, None]).float()
        reported = intensity[has_return] / measured_m.clip(1) ** lidar.range_exponent
        scan = Scan(
            points,
            torch.from_numpy(reported).float() if lidar.intensity else None,
            times_s.expand(shape)[torch.tensor(has_return)] if has_times else None,
        )
        return scan[lidar.order_returns(has_return, rng)]

    def _compute_sun_exposure(self, hits: _Hits) -> Floats:
        """Return the cosine of the sun's angle of incidence, and 0 in shadow."""
        exposure = (hits.normal @ self._sun).clip(0) * hits.is_hit
        if self._has_shadows:
            faces_sun = exposure > 0
            origins = (hits.position + 0.02 * hits.normal)[faces_sun]
            directions = np.tile(self._sun, (len(origins), 1))
            exposure[faces_sun] *= self._mesh.is_unobstructed(origins, directions)
        return exposure

    def _compute_sky(self, direction: Floats) -> Floats:
        """Return the sky's RGB radiance, broadcastable to the (H, W, 3) directions."""
        if not self._effects.clouds:
            return self._sky
        scale = 0.4 / (np.abs(direction[..., 2]) + 0.2)
        u, v = direction[..., 0] * scale, direction[..., 1] * scale
        cover = self._textures.sample(Pattern.CLOUDS, u, v, np.zeros_like(u))[..., None] ** 2
        return self._sky * 0.5 + cover * (1.5 * self._sky.max() - 0.5 * self._sky)

    def _intersect(self, rays: Rays, static_mesh: Mesh) -> _Intersections:
        shape = rays.origins.shape[:2]
        origins, directions = rays.origins.reshape(-1, 3), rays.directions.reshape(-1, 3)
        triangle, range_m = static_mesh.intersect(origins, directions)
        is_moving, object_poses = np.zeros(len(origins), bool), np.empty(origins.shape)
        for moving_object, first_triangle in self._moving_objects:
            if hits := moving_object.intersect(rays):
                is_nearer = hits.ranges_m < range_m[hits.ray_indices]
                indices = hits.ray_indices[is_nearer]
                triangle[indices] = first_triangle + hits.triangles[is_nearer]
                range_m[indices] = hits.ranges_m[is_nearer]
                is_moving[indices], object_poses[indices] = True, hits.planar_poses[is_nearer]
        grids = triangle.reshape(shape), range_m.reshape(shape), is_moving.reshape(shape)
        return _Intersections(*grids, object_poses[is_moving])

    def _shade_rays(self, rays: Rays, static_mesh: Mesh, footprint_rad: float) -> _Hits:
        """Intersect the rays with the scene, and look up the surfaces' textures."""
        origins, directions = rays.origins, rays.directions
        intersections = self._intersect(rays, static_mesh)
        triangle, range_m = intersections.triangle, intersections.range_m
        is_hit = triangle >= 0
        range_m = np.where(is_hit, range_m, np.float32(1))
        position = origins + directions * range_m[..., None]

        axes, material = self._axes.take(triangle, 0), self._material_index.take(triangle)
        # Textures move with their objects.
        is_moving, object_poses = intersections.is_moving, intersections.object_poses
        axes[is_moving] = rotate_vectors(axes[is_moving], object_poses[:, 2:])
        local_position = position.copy()
        local_position[is_moving] -= object_poses * (1, 1, 0)
        u_m, v_m = _dot(axes[:, :, 0], local_position), _dot(axes[:, :, 1], local_position)
        cosine = _dot(axes[:, :, 2], directions)
        incidence = np.abs(cosine).clip(1e-3)
        footprint_m = footprint_rad * range_m / np.sqrt(incidence)
        albedo = self._sample_albedo(material, u_m, v_m, footprint_m)
        normal = axes[:, :, 2] * -np.sign(cosine)[..., None]
        return _Hits(is_hit, range_m, directions, position, normal, incidence, albedo)

    def _sample_albedo(
        self, material: NDArray[np.int64], u_m: Floats, v_m: Floats, footprint_m: Floats
    ) -> Floats:
        tile_m = self._tile_m.take(material)
        blend = self._textures.sample(
            self._pattern.take(material), u_m / tile_m, v_m / tile_m, footprint_m / tile_m
        )
        dirt = self._textures.sample(
            Pattern.GRAIN, u_m / _DIRT_TILE_M, v_m / _DIRT_TILE_M, footprint_m / _DIRT_TILE_M
        )
        first, second = (self._albedos[:, index].take(material, 0) for index in (0, 1))
        albedo = first + (second - first) * blend[..., None]
        albedo *= (1 + (dirt - 0.5) * self._grain.take(material))[..., None]
        if self._photo_textures:
            albedo *= self._photo_textures.sample_gains(material, u_m, v_m, footprint_m)
        return albedo


def _transform_rays(world_from_sensor: Tensor, rays: Floats, times_s: Array, axis: int) -> Rays:
    """Apply one pose and time, or one for each row (`axis` 0) or column (1) of the rays."""
    pose = world_from_sensor.float().numpy()
    line_axis = axis if len(pose) > 1 else 1
    directions = rays.swapaxes(0, line_axis) @ pose[:, :3, :3].swapaxes(1, 2)
    origins = np.broadcast_to(np.expand_dims(pose[:, :3, 3], 1 - axis), rays.shape).copy()
    directions = np.ascontiguousarray(directions.swapaxes(0, line_axis))
    return Rays(origins, directions, np.expand_dims(times_s, 1 - axis))


def _compute_lamplight(
    hits: _Hits, camera_position: NDArray[np.float64], rng: np.random.Generator
) -> Floats:
    """Return (H, W, 3) irradiance from a few street lamps and headlights, without shadows."""
    irradiance = np.zeros_like(hits.position)
    for _ in range(_LAMP_COUNT):
        offset = rng.normal((0, 0, 3), (12, 12, 1)) * rng.choice([0.1, 1])
        to_lamp = (camera_position + offset).astype(np.float32) - hits.position
        distance_squared = _dot(to_lamp, to_lamp) + 4
        strength = 40 * _dot(to_lamp, hits.normal).clip(0) / distance_squared**1.5
        irradiance += strength[..., None] * rng.uniform((0.8, 0.6, 0.3), 1).astype(np.float32)
    return irradiance


@lru_cache(16)
def _compute_pixel_rays(lens: Lens) -> tuple[Floats, NDArray[np.bool_]]:
    """Return a unit ray for each pixel, and the (H, W, 1) mask of the lens's field of view."""
    rays = lens.unproject(lens.make_pixel_grid())
    return _normalize(rays.nan_to_num(1).numpy()), rays.isfinite().all(-1, keepdim=True).numpy()


def _dot(first: NDArray[np.floating], second: NDArray[np.floating]) -> Floats:
    return np.einsum("...i,...i->...", first, second)


def _normalize(vectors: NDArray[np.floating]) -> Floats:
    length = np.sqrt(_dot(vectors, vectors))[..., None]
    return np.asarray(vectors / length.clip(1e-12), np.float32)
