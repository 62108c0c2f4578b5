# A short evaluation from close starts, which a matcher with a small search range can handle.
frames: 6
evaluation:
  trials: 1
  translation_m: 0.1
  rotation_deg: 0.7
  protocols: [per_camera]
