"""Errors that the user can mend. Each message names the cause and the remedy."""


class InputError(ValueError):
    """Bad input of any kind; the command line prints it and exits with status 2."""


class RigError(InputError):
    """A rig description that is malformed or that this release cannot use."""


class RecordingError(InputError):
    """A recording, or one of its files, that cannot be read."""


class DamagedFrameError(RecordingError):
    """One image or scan that cannot be used. Calibration skips it."""


class WeightsError(InputError):
    """A weights file that cannot be loaded."""
