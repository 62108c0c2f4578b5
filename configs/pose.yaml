# An optional last stage for the compact matcher's fine network: a short run through the bundle
# adjustment, which learns each match's confidence. The bundled weights have not had it.
model:
  weights: runs/fine/weights.safetensors
  pose_weight: 0.1
  learning_rate: 0.0005
  weight_decay: 0
  freeze_statistics: true
data:
  simulated_rigs: 240
  simulated_share: 0.6
  validation_samples: 32
  batch_size: 2
  frames: 8
  crops: {thinned: 0.3}
  seed: 2
trainer:
  default_root_dir: runs/pose
  max_steps: 1000
  val_check_interval: 250
  gradient_clip_val: 5
  log_every_n_steps: 10
