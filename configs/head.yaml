# Trains a match head on the bundled matcher, through the bundle adjustment, on whole frames of
# recordings with a true calibration. The head learns each match's weight and information.
#   python train.py fit --config configs/head.yaml --data.real '[{path: my-recording}]'
model:
  weights: bundled
  head: {width: 48}
  matching_weight: 0.1
  pose_weight: 1
  adjustment: {gate_px: null}
  learning_rate: 0.01
  weight_decay: 0
  match_cache: runs/matches
data:
  simulated_rigs: 0
  held_out: 0.3
  validation_samples: 16
  batch_size: 1
  cameras: 2
  frames: 4
trainer:
  default_root_dir: runs/head
  max_steps: 300
  val_check_interval: 100
  num_sanity_val_steps: 0
  gradient_clip_val: 1
  log_every_n_steps: 10
