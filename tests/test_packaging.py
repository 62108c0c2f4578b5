import os
import shutil
import subprocess
import sys
import zipfile

from tests.helpers import ROOT


def test_the_wheel_works_outside_a_clone_and_beside_one(tmp_path, street_directory):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert "Meta" in (site / "calibnet/_vendor/theseus/LICENSE").read_text()
    assert "CC-BY-NC-SA-4.0" in next(site.glob("*.dist-info/METADATA")).read_text("utf-8")
    script = (
        "import sys; sys.modules['embreex'] = None  # as on Linux on ARM\n"
        "import calibnet as c, calibnet.bundled as b, dataclasses as d\n"
        "settings = d.replace(c.load_settings('kitti'), frames=1)\n"
        "c.calibrate(sys.argv[1], out='out', settings=settings)\n"
        "print(sys.modules['theseus'].__file__, b.WEIGHTS, b.SWEEP, sep='\\n')"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, street_directory],
        env=os.environ | {"PYTHONPATH": str(site)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert [
        line.startswith(str(site)) and os.path.isfile(line) for line in process.stdout.splitlines()
    ] == [True] * 3
    assert "<img" in (tmp_path / "out/report.html").read_text("utf-8")

    # A script in a fresh clone imports the clone, which has no Theseus.
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "calibnet", clone / "calibnet", ignore=shutil.ignore_patterns("_vendor"))
    shutil.copy(ROOT / "evaluate.py", clone)
    (clone / "checkpoints").symlink_to(ROOT / "checkpoints")
    options = ["--frames=1", "--evaluation.trials=1", "--evaluation.default_procedure=false"]
    process = subprocess.run(
        [sys.executable, "-v", "evaluate.py", street_directory, "--cameras=front", *options],
        env=os.environ | {"PYTHONPATH": str(site)},
        cwd=clone,
        capture_output=True,
        text=True,
    )
    assert (process.returncode, "bundle adjustment" in process.stdout) == (0, True)
    assert str(clone / "calibnet/evaluation") in process.stderr
    assert str(site / "calibnet/_vendor/theseus") in process.stderr
