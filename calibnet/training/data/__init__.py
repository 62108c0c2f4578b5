"""Labelled recordings, simulated examples, and the crops that are cut from them."""
