# Fine-tunes the last network of the bundled matcher, through the bundle adjustment, on recordings
# with a true calibration:
#   python train.py fit --config configs/finetune.yaml --data.real '[{path: my-recording}]'
model:
  weights: bundled
  pose_weight: 0.1
  learning_rate: 0.003
  weight_decay: 0
  freeze_statistics: true
data:
  simulated_rigs: 0
  held_out: 0.15
  validation_samples: 16
  batch_size: 1
  cameras: 2
  frames: 8
trainer:
  default_root_dir: runs/finetune
  max_steps: 1000
  val_check_interval: 200
  gradient_clip_val: 5
  log_every_n_steps: 10
