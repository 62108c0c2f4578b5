# Trains a match head without labels: two halves of a rig's frames, each solved through the bundle
# adjustment, must agree. The recordings' calibration serves only as the first guess.
#   calibnet finetune my-recording --recipe self-train-head
model:
  weights: bundled
  head: {width: 48}
  matching_weight: 0
  consistency_weight: 1
  adjustment: {gate_px: null}
  learning_rate: 0.01
  weight_decay: 0
data:
  self_labelled: true
  simulated_rigs: 0
  held_out: 0.3
  validation_samples: 16
  batch_size: 1
  cameras: 2
  frames: 4
trainer:
  default_root_dir: runs/self-train-head
  max_steps: 300
  limit_train_batches: 300
  num_sanity_val_steps: 0
  gradient_clip_val: 1
  log_every_n_steps: 10
