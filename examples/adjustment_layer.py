"""`BundleAdjustment` as a layer of a small model, which is trained on the pose error alone.

The matches are synthetic. A third lie on a moving object and are all 2 px off in one direction,
which no robust loss removes. The model learns from a noisy descriptor to give them no weight, and
it learns the focal length, which starts 2% too long.
"""

import torch
from torch import Tensor, nn

import calibnet

TRUE_LENS = calibnet.Pinhole(640, 480, 500.0, 500.0, 319.5, 239.5)
TRUE_POSE = torch.eye(4, dtype=torch.float64)


class WeightedCalibration(nn.Module):
    def __init__(self, focal_px: float) -> None:
        super().__init__()
        self.initial_focal_px = focal_px
        self.focal_change_percent = nn.Parameter(torch.zeros(()))
        self.predict_logit = nn.Linear(4, 1)
        self.adjust = calibnet.BundleAdjustment(calibnet.AdjustmentSettings(gate_px=None))

    @property
    def focal_px(self) -> Tensor:
        return self.initial_focal_px * (1 + self.focal_change_percent / 100)

    def forward(self, points: Tensor, pixels: Tensor, descriptors: Tensor, start: Tensor) -> Tensor:
        """Return the (4, 4) `camera_from_lidar`."""
        confidence = self.predict_logit(descriptors)[:, 0].sigmoid()
        matches = calibnet.Matches(points, pixels, confidence, torch.zeros(len(points)).long())
        lens = TRUE_LENS.with_values([self.focal_px, self.focal_px, TRUE_LENS.cx, TRUE_LENS.cy])
        return self.adjust([lens], [matches], start[None]).camera_from_lidar[0]


def sample_problem(match_count: int = 300) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return points, their noisy pixels, their descriptors, and a wrong first pose."""
    true_pixels = torch.rand(match_count, 2) * torch.tensor([639, 479])
    points = TRUE_LENS.unproject(true_pixels) * (4 + 16 * torch.rand(match_count, 1))
    is_moving = (torch.rand(match_count, 1) < 1 / 3).float()
    pixels = true_pixels + 0.2 * torch.randn(match_count, 2) + 2 * is_moving
    descriptors = 2 * is_moving - 1 + torch.randn(match_count, 4)
    start = TRUE_POSE.clone()
    start[:3, 3] = 0.05 * torch.randn(3)
    return points, pixels, descriptors, start


def compute_pose_error_m(pose: Tensor) -> Tensor:
    """Return how far the error moves points at 10 m."""
    difference = pose - TRUE_POSE
    return torch.cat([10 / 2**0.5 * difference[:3, :3].flatten(), difference[:3, 3]]).norm()


@torch.no_grad()
def measure_mean_error_m(model: WeightedCalibration) -> float:
    return sum(float(compute_pose_error_m(model(*sample_problem()))) for _ in range(10)) / 10


def train_model(step_count: int = 60) -> tuple[float, float, float]:
    """Return the mean pose error before and after, on new problems, and the focal length."""
    torch.manual_seed(0)
    model = WeightedCalibration(1.02 * TRUE_LENS.fx)
    optimizer = torch.optim.Adam(model.parameters(), 0.2, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    initial_error_m = measure_mean_error_m(model)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_pose_error_m(model(*sample_problem())).backward()
        optimizer.step()
        schedule.step()
    return initial_error_m, measure_mean_error_m(model), model.focal_px.item()


if __name__ == "__main__":
    before_m, after_m, focal_px = train_model()
    print(f"Pose error: {100 * before_m:.2f} cm before, {100 * after_m:.2f} cm after")
    print(f"Focal length: {focal_px:.1f} px; the true one is {TRUE_LENS.fx:.1f} px")
