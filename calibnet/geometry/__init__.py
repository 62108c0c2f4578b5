"""Poses, lens models, the rig and matches. Knows no file and no network."""
