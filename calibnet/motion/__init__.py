"""Odometry, deskewing and local maps."""
