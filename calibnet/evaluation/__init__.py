"""Perturbations, metrics and tables."""
