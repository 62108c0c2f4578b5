"""Detecting extrinsic changes online, with a sliding window per camera."""
