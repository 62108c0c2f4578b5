# The paper's procedure, with its settings for Walkley, where the matcher is out of its domain.
procedure: paper
frames: 100
adjustment:
  cauchy_scale_px: 8
  gate_px: 16
  pose_prior: 2
  relative_prior: 10
evaluation:
  published: walkley
