# A random search over Stage 2's settings. `calibnet search` draws from the same ranges.
#   wandb sweep configs/sweeps/stage2.yaml
#   RECORDING=path/to/recording wandb agent SWEEP_ID
method: random
metric: {name: score, goal: minimize}
parameters:
  adjustment.pose_prior: {distribution: log_uniform_values, min: 0.1, max: 100.0}
  adjustment.relative_prior: {distribution: log_uniform_values, min: 0.1, max: 100.0}
  adjustment.cauchy_scale_px: {distribution: log_uniform_values, min: 0.5, max: 16.0}
  adjustment.gate_px: {distribution: log_uniform_values, min: 1.0, max: 32.0}
command:
  - calibnet
  - evaluate
  - ${envvar:RECORDING}
  - --config=kitti
  - --evaluation.default_procedure=false
  - --out=runs/sweep
  - --wandb=calibnet
  - ${args}
