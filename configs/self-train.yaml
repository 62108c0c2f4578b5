# Fine-tunes on recordings that have only a first guess. Each epoch labels them anew.
# `calibnet finetune` runs this recipe, and then judges whether the result is any better.
#   python train.py fit --config configs/self-train.yaml --data.real '[{path: my-recording}]'
model:
  weights: bundled
  pose_weight: 0.1
  learning_rate: 0.003
  weight_decay: 0
  freeze_statistics: true
data:
  self_labelled: true
  # Simulated rigs have exact truth, and keep the network from learning its labels' errors.
  simulated_rigs: 12
  simulated_share: 0.15
  cache: null
  held_out: 0.3
  validation_samples: 16
  batch_size: 1
  cameras: 2
  frames: 8
trainer:
  default_root_dir: runs/self-train
  max_steps: 900
  limit_train_batches: 300
  reload_dataloaders_every_n_epochs: 1
  gradient_clip_val: 5
  log_every_n_steps: 10
