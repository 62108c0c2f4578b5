# Trains the example matcher from scratch, with no loss but the pose error after the adjustment.
model:
  matcher: edge_matcher.EdgeMatcher
  matching_weight: 0
  pose_weight: 1
  learning_rate: 0.01
data:
  real: [{path: "runs/example/splits.yaml:train"}]
  validation: [{path: "runs/example/splits.yaml:test"}]
  simulated_rigs: 0
  validation_samples: 8
  batch_size: 1
  frames: 3
  whole_frames: {translation_m: 0.1, rotation_deg: 0.7}
report: {translation_m: 0.1, rotation_deg: 0.7}
trainer:
  default_root_dir: runs/edge-matcher
  max_steps: 60
  val_check_interval: 60
  num_sanity_val_steps: 0
  gradient_clip_val: 1
  log_every_n_steps: 10
