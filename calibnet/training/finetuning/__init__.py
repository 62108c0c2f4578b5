"""Self-training: pseudo-labels, the training run, and the acceptance test."""
