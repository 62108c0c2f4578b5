"""Whatever needs known intrinsics refuses a camera without them."""

from pathlib import Path

import pytest
import yaml

from calibnet import InputError, Settings


@pytest.mark.parametrize(
    "command",
    [
        "calibrate RECORDING --rig unknown.yaml --intrinsics fixed",
        "calibrate RECORDING --rig unknown.yaml --procedure paper",
        "finetune RECORDING --rig unknown.yaml --intrinsics fixed",
        "check RECORDING --rig unknown.yaml",
        "monitor RECORDING --rig unknown.yaml",
        "evaluate RECORDING --rig unknown.yaml",
        "search RECORDING --rig unknown.yaml",
        "refine matches.npz --rig unknown.yaml",
        "export unknown.yaml --format ros2",
        "export unknown.yaml --format opencv",
    ],
)
def test_a_camera_without_intrinsics_is_refused(cli, street_directory, command):
    document = yaml.safe_load((street_directory / "rig.yaml").read_text())
    del document["cameras"]["left"]["intrinsics"]
    Path("unknown.yaml").write_text(yaml.safe_dump(document))
    status, text = cli(
        *(street_directory if word == "RECORDING" else word for word in command.split())
    )
    assert (status, text.count("\n")) == (2, 1)
    assert "camera left has no intrinsics" in text
    assert list(Path().iterdir()) == [Path("unknown.yaml")]


def test_an_unknown_intrinsics_mode_is_refused(cli, street_directory):
    assert cli("calibrate", street_directory, "--intrinsics", "free")[0] == 2
    with pytest.raises(InputError, match="auto or fixed"):
        Settings(intrinsics="free")
