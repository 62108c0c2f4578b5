"""The report as a tool, in headless Chromium."""

import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import calibnet
from calibnet import Calibration, Camera, Rig, Settings
from calibnet.calibration.previews import add_previews
from calibnet.geometry import poses
from calibnet.geometry.rig import Lidar
from calibnet.output.report import render_report
from calibnet.results import CameraResult, LidarResult, Preview
from tests.formats.test_guesses import BODY_FROM_OPTICAL, make_rpy_pose
from tests.helpers import LENSES, MinimalMatcher, assert_near, load_views
from tests.output.test_exports import make_random_pose

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
ODD_NAMES = [
    '</script><img src=x onerror="alert(1)">',
    "__proto__",
    "00",
    "a: #b\n  'c' \\ 前 🚗 {{x}}",
]
GOOD = CameraResult("good", ("evidence",))
READ_CANVAS = """async (id) => {
  await updateScene();
  await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
  const canvas = document.getElementById(id);
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const summary = { checksum: 0, count: 0, x: 0, y: 0 };
  for (let index = 0; index < data.length / 4; index++) {
    const sum = data[4 * index] + data[4 * index + 1] + data[4 * index + 2];
    summary.checksum = (31 * summary.checksum + sum) % 1e9;
    if (sum < 60) continue;
    summary.count += 1;
    summary.x += index % canvas.width + 0.5;
    summary.y += Math.floor(index / canvas.width) + 0.5;
  }
  return summary;
}"""
"""Returns a checksum, and the count and the summed coordinates of the pixels that are not black."""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@contextmanager
def open_report(browser, calibration, width=1000):
    """Yield the page, and fail if it made a request, logged an error or opened a dialog."""
    path = Path("report.html").absolute()
    path.write_text(render_report(calibration), "utf-8")
    with browser.new_context(viewport={"width": width, "height": 700}, offline=True) as context:
        page, urls, problems = context.new_page(), [], []
        page.set_default_timeout(120_000)
        page.on("request", lambda request: urls.append(request.url))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(str(problem)))
        page.on("console", lambda item: item.type == "error" and problems.append(item.text))
        page.goto(path.as_uri())
        yield page
    assert problems == []
    assert [url for url in urls if not url.startswith(("data:", "blob:"))] == [path.as_uri()]


def save_rig(page):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as("saved.yaml")
    return calibnet.read_rig("saved.yaml")


def nudge_pose(camera_from_lidar, xyz_m, rpy_deg):
    lidar_from_body = np.linalg.inv(BODY_FROM_OPTICAL @ camera_from_lidar.numpy())
    lidar_from_camera = lidar_from_body @ make_rpy_pose(xyz_m, rpy_deg) @ BODY_FROM_OPTICAL
    return torch.from_numpy(np.linalg.inv(lidar_from_camera))


def test_a_failed_camera_is_inspected_nudged_and_calibrated_again(browser, street):
    truth = street.rig.require_poses()
    wrong_pose = nudge_pose(truth["left"], [0, 0, 0], [0, 0, 12])
    guess = street.rig.with_poses({"left": wrong_pose})
    rig = guess.with_verdicts({"front": "good", "left": "failed"})
    results = {"front": GOOD, "left": CameraResult("failed", ("too few inliers",))}
    views = load_views(street, dict.fromkeys(results, (2, 5)))
    with open_report(
        browser, add_previews(Calibration(rig, guess, results, Settings()), views)
    ) as page:
        pictures = [page.evaluate(READ_CANVAS, "overlay")]

        def read_changed_overlay():
            pictures.append(page.evaluate(READ_CANVAS, "overlay"))
            assert pictures[-1]["checksum"] != pictures[-2]["checksum"]

        page.click("#next-frame")
        read_changed_overlay()
        page.click("#tab-1")
        read_changed_overlay()
        assert page.input_value("[name=frame]") == "000005"
        page.hover("#overlay")
        page.mouse.wheel(0, -250)
        page.wait_for_selector("#overlay.zoomed")
        read_changed_overlay()
        assert page.inner_text("#zoom-level") == "2.0×"
        page.mouse.down()
        page.mouse.move(100, 300)
        page.mouse.up()
        read_changed_overlay()
        for label in ("Intensity", "Only edges"):
            page.get_by_label(label, exact=True).check()
            read_changed_overlay()
        page.fill("[name=size]", "5")
        read_changed_overlay()

        cloud = page.evaluate(READ_CANVAS, "scene")
        page.fill("#nudge-yaw", "-11")
        page.get_by_label("Increase up").click()
        read_changed_overlay()
        assert "a guess, not a calibration" in page.inner_text("#shown-pose")
        assert cloud["count"] > 5000
        assert page.evaluate(READ_CANVAS, "scene")["checksum"] != cloud["checksum"]
        saved = save_rig(page)

    assert [camera.verdict for camera in saved.cameras.values()] == ["good", "guess"]
    expected = {"front": truth["front"], "left": nudge_pose(wrong_pose, [0, 0, 0.01], [0, 0, -11])}
    assert_near(saved.require_poses(), expected, 1e-5, 1e-4)
    settings, matchers = Settings(cameras=("left",)), [MinimalMatcher(truth["left"])]
    result = calibnet.calibrate(street, "saved.yaml", settings=settings, matchers=matchers)
    assert result.trusted
    assert_near(result.rig.require_poses(), truth, 0.001, 0.01)


def test_the_page_projects_as_python_does_for_every_lens(browser):
    """Four times the usual resolution, through a further LiDAR, and at the nudged pose."""
    rng, reference_from_lidar = np.random.default_rng(0), make_random_pose(9)
    directions = torch.nn.functional.normalize(torch.from_numpy(rng.normal(size=(4000, 3))))
    points = (directions * torch.from_numpy(np.exp(rng.uniform(0, 5, (4000, 1))))).float()
    cameras = {
        name: Camera(lens.resize(4 * lens.width, 4 * lens.height), make_random_pose(seed))
        for seed, (name, lens) in enumerate(LENSES.items())
    }
    rig = Rig(cameras, lidars={"a": Lidar(reference_from_lidar)})
    preview = Preview("0", torch.zeros(3, 40, 64, dtype=torch.uint8), points, lidar="a")
    calibration = Calibration(
        rig,
        rig,
        dict.fromkeys(cameras, GOOD),
        Settings(),
        dict.fromkeys(cameras, preview),
        lidars={"a": LidarResult("good", ("evidence",))},
    )
    with open_report(browser, calibration) as page:
        for index, (name, camera) in enumerate(cameras.items()):
            page.click(f"#tab-{index}")
            page.fill("#nudge-roll", "3")
            page.fill("#nudge-left", "-20")
            actual = np.reshape(page.evaluate("[...overlay.projections]"), (-1, 3))[:, :2]
            pose = nudge_pose(camera.camera_from_lidar, [0, -0.2, 0], [3, 0, 0])
            camera_points = poses.transform(pose @ reference_from_lidar, points.double())
            expected, is_visible = camera.lens.observe(camera_points)
            is_drawn = np.isfinite(actual[:, 0])
            assert is_drawn.sum() > 200, name
            assert (is_drawn != is_visible.numpy()).sum() <= 1, name
            error_px = np.linalg.norm(actual - expected.numpy(), axis=1)[is_drawn].max()
            assert error_px < 0.5, name


def test_a_point_is_drawn_on_its_pixel_at_any_zoom(browser):
    """The image is half the lens's size, and has a white square around the point's pixel."""
    lens, pose = LENSES["plumb_bob"], make_random_pose(1)
    image = torch.zeros(3, lens.height // 2, lens.width // 2, dtype=torch.uint8)
    image[:, 88:96, 168:176] = 255
    pixel = torch.tensor([[2 * 172 - 0.5, 2 * 92 - 0.5]], dtype=torch.float64)
    points = poses.transform(pose.inverse(), 10 * lens.unproject(pixel)).float()
    previews = [Preview("square", image, points[:0]), Preview("point", 0 * image, points)]
    rig = Rig({"a": Camera(lens, pose)})
    calibration = Calibration(rig, rig, {"a": GOOD}, Settings(), preview_frames={"a": previews})
    with open_report(browser, calibration) as page:
        for zoom in (1, 1.5, 2.25):
            centres = []
            for _ in previews:
                summary = page.evaluate(READ_CANVAS, "overlay")
                centres.append(np.array([summary["x"], summary["y"]]) / summary["count"])
                page.click("#next-frame")
            scale = zoom * page.locator("#overlay").bounding_box()["width"] / lens.width
            assert np.abs(centres[0] - centres[1]).max() < max(0.5 * scale, 0.75)
            page.click("#zoom-in")


def test_odd_names_stay_text_on_a_phone_and_in_the_saved_file(browser):
    cameras = dict.fromkeys(
        ODD_NAMES, Camera(LENSES["pinhole"], make_random_pose(0), verdict="good")
    )
    cameras[ODD_NAMES[0]] = Camera(LENSES["pinhole"], has_intrinsics=False).with_verdict("failed")
    cameras[ODD_NAMES[1]] = replace(cameras[ODD_NAMES[1]], fixed=True)
    rig = Rig(cameras, lidars={ODD_NAMES[0]: Lidar(make_random_pose(1), verdict="good")})
    results = {name: CameraResult(camera.verdict, (name,)) for name, camera in cameras.items()}
    with open_report(browser, Calibration(rig, rig, results, Settings()), width=360) as page:
        assert page.locator(".tab").all_text_contents() == ODD_NAMES
        assert page.evaluate("[document.images.length, document.documentElement.scrollWidth]") == [
            0,
            360,
        ]
        for index in (0, 1, 3):
            page.click(f"#tab-{index}")
            page.fill("#nudge-forward", "10")
        saved = save_rig(page)
    assert list(saved.cameras) == ODD_NAMES
    assert [camera.verdict for camera in saved.cameras.values()] == [
        "guess",
        "guess",
        "good",
        "guess",
    ]
    assert not any(camera.fixed for camera in saved.cameras.values())
    assert not saved.cameras[ODD_NAMES[0]].has_intrinsics
    assert saved.lidars[ODD_NAMES[0]].verdict == "good"
