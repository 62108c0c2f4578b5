"""Ray-cast scenes with exact truth, as recordings, for the demo, tests and training."""
