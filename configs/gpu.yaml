# Add this after coarse.yaml or fine.yaml on a GPU, and set data.workers.
# Examples stay on the GPU, at about 12 MB a simulated rig, and are rendered during training.
model:
  chunk: 128
  compile: true
data:
  simulated_rigs: 3000
  batch_size: 128
  store: {initial_rigs: 16}
  validation_samples: 64
trainer:
  precision: bf16-mixed
  benchmark: true
  num_sanity_val_steps: 0
  val_check_interval: 2500
  log_every_n_steps: 100
