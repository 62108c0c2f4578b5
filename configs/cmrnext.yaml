# CMRNext's own recipe, for one network from scratch. Give the data with --data.root and --data.real.
# This is the last stage. For the first and second, set data.flow_crops.translation_m and
# rotation_deg to 1.5 and 20, or to 0.1 and 1, and model.cmrnext.wide to true for the first.
model:
  cmrnext: {wide: false}
  optimiser: adam
  learning_rate: 3.0e-4
  weight_decay: 5.0e-6
  chunk: 4
data:
  simulated_rigs: 0
  held_out: 0.05
  batch_size: 4
  kept_images: 0
  flow_crops: {width: 960, height: 320, translation_m: 0.05, rotation_deg: 0.2}
trainer:
  default_root_dir: runs/cmrnext
  # 150 times 36,000 samples on one GPU. Divide both by the number of GPUs.
  max_steps: 1350000
  val_check_interval: 9000
  gradient_clip_val: 1
  precision: 32-true
