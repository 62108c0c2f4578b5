"""What the monitor reports."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from calibnet.results import format_pose_error

EventKind = Literal["steady", "moved", "settled", "blind"]


@dataclass(frozen=True)
class Event:
    kind: EventKind
    camera: str
    frame: int
    """The index, among all frames given so far, of the one that caused the event."""
    stamp_s: float | None
    moved_m: float
    moved_deg: float
    """From the given calibration, or else from where the camera last settled."""
    camera_from_lidar: Tensor
    reason: str | None = None
    """Why a `blind` camera cannot be monitored."""

    def text(self) -> str:
        distance = format_pose_error((self.moved_m, self.moved_deg))
        descriptions = {
            "steady": f"is within {distance}",
            "moved": f"moved by about {distance}",
            "settled": f"settled {distance} from its previous pose",
            "blind": f"cannot be monitored: {self.reason}",
        }
        return f"frame {self.frame}: {self.camera} {descriptions[self.kind]}"
