"""From poses to verdicts: evidence, cross-validation, nuisance tests and diagnostics."""
