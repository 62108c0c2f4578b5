# Trains the compact matcher's coarse network from scratch, on simulated scenes alone.
model:
  network:
    widths: [16, 32, 64, 112]
    beam_gaps: true
    passes:
      - {focal_px: 200, wide: true, points: 400}
data:
  simulated_rigs: 240
  simulated_share: 0.5
  batch_size: 6
  crops:
    width: 288
    height: 96
    focal_px: [170, 280]
    shift_px: 28
    roll_deg: 9
    turn_deg: 5
    translation_m: 0.45
    upside_down: 0
    thinned: 0.3
trainer:
  default_root_dir: runs/coarse
  max_steps: 7000
  val_check_interval: 1000
  log_every_n_steps: 10
