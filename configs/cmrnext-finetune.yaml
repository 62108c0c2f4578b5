# Add this after finetune.yaml or self-train.yaml when --model.weights names CMRNext's files.
model:
  optimiser: adam
  learning_rate: 3.0e-5
  weight_decay: 5.0e-6
data:
  frames: 2
