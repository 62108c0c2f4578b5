# Trains the compact matcher's fine network from scratch, on simulated scenes alone.
model:
  network:
    widths: [16, 48, 64, 96]
    beam_gaps: true
    passes:
      - {focal_px: 360, radius_cells: 7, points: 700}
      - {focal_px: 720, radius_cells: 5, points: 1500}
data:
  simulated_rigs: 240
  simulated_share: 0.5
  batch_size: 4
  crops: {width: 224, height: 160, shift_px: 24, upside_down: 0.15, thinned: 0.3}
trainer:
  default_root_dir: runs/fine
  max_steps: 22000
  val_check_interval: 1000
  log_every_n_steps: 10
