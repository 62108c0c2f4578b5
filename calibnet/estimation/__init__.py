"""From views to poses: initialization, refinement, stereo constraints and the pose graph."""
