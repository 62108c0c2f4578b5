"""File formats that readers and exports share: `rig.yaml`, intrinsics files and tf trees."""
