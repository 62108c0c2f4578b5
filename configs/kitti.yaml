# The paper's procedure, with its settings for KITTI odometry.
procedure: paper
frames: 100
adjustment:
  cauchy_scale_px: 4
  gate_px: 3
  pose_prior: 1
  relative_prior: 5
evaluation:
  cameras: [image_2, image_3]
  truth: cmrnext
  published: kitti
