"""The matching losses, and the pose loss after the bundle adjustment."""
