"""Binning and a region of interest: between a sensor's lens and that of its delivered images."""

from dataclasses import dataclass, replace

from calibnet.errors import RigError
from calibnet.geometry.lenses import Lens

MIN_IMAGE_SIDE_PX = 16


@dataclass(frozen=True)
class SensorWindow:
    """The part of the calibrated image that the driver delivers."""

    sensor_size: tuple[int, int]
    """Width and height of the whole sensor, in unbinned pixels."""
    region: tuple[int, int, int, int] | None = None
    """x offset, y offset, width and height, in unbinned pixels."""
    binning: tuple[int, int] = (1, 1)

    @property
    def image_size(self) -> tuple[int, int]:
        """Width and height of the delivered images."""
        width, height = self.region[2:] if self.region else self.sensor_size
        return width // self.binning[0], height // self.binning[1]

    def apply(self, lens: Lens) -> Lens:
        """Return the lens of the delivered images, given that of the whole sensor."""
        if self.region:
            left, top, width, height = self.region
            if left + width > lens.width or top + height > lens.height:
                raise RigError(
                    f"its {self.describe()} does not lie in its {lens.width} × {lens.height} "
                    "image; state the size and the intrinsics of the whole sensor"
                )
            lens = lens.crop(left, top, width, height)
        width, height = self.image_size
        if min(width, height) < MIN_IMAGE_SIDE_PX:
            raise RigError(f"its {self.describe()} leaves under {MIN_IMAGE_SIDE_PX} px; correct it")
        if self.binning == (1, 1):
            return lens
        whole_bins = replace(lens, width=width * self.binning[0], height=height * self.binning[1])
        return whole_bins.resize(width, height)

    def invert(self, lens: Lens) -> Lens:
        """Return the lens of the whole sensor, given that of the delivered images."""
        unbinned = lens.resize(lens.width * self.binning[0], lens.height * self.binning[1])
        left, top = self.region[:2] if self.region else (0, 0)
        return unbinned.crop(-left, -top, *self.sensor_size)

    def describe(self) -> str:
        """Return the window as text."""
        parts = []
        if self.binning != (1, 1):
            parts.append("binning {} × {}".format(*self.binning))
        if self.region:
            parts.append("roi of {2} × {3} at ({0}, {1})".format(*self.region))
        return " and ".join(parts)
