import numpy as np
import torch

from benchmarks.problems import make_problem
from calibnet import SelectionSettings
from calibnet.adjustment.selection import select_matches


def test_selection_equals_a_plain_loop():
    [camera] = make_problem([5000], weighted=True)
    camera.points[:50] *= -1
    lens, best = camera.lens, {}
    for row, (point, (u, v), c, frame) in enumerate(
        zip(camera.points, camera.pixels + 0.5, camera.confidence, camera.frame, strict=True)
    ):
        if (
            camera.start[2] @ [*point, 1] > 0
            and c >= 0.3
            and 0 <= u < lens.width
            and 0 <= v < lens.height
        ):
            cell = (frame, int(u / lens.width * 40), int(v / lens.height * 25))
            best[cell] = max(best.get(cell, (0, 0)), (c, row))
    rows = [
        row
        for frame in range(10)
        for _, row in sorted((x for cell, x in best.items() if cell[0] == frame), reverse=True)[
            :200
        ]
    ]
    selected = select_matches(
        camera.build_matches(),
        lens,
        torch.tensor(camera.start),
        SelectionSettings(0.3, (40, 25), 200),
    )
    np.testing.assert_array_equal(selected.points, camera.points[sorted(rows)])


def test_ties_go_by_a_seeded_draw_and_not_by_scan_order():
    [camera] = make_problem([5000])
    matches = camera.build_matches()[torch.tensor(camera.pixels[:, 1]).argsort()]

    def select_with_seed(seed):
        settings = SelectionSettings(max_per_frame=50)
        return select_matches(
            matches, camera.lens, torch.tensor(camera.start), settings, seed
        ).pixels

    assert torch.equal(select_with_seed(0), select_with_seed(0))
    assert not torch.equal(select_with_seed(0), select_with_seed(1))
    assert 160 < select_with_seed(0)[:, 1].mean() < 215
