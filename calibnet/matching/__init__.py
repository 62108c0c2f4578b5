"""Matchers: networks that pair LiDAR points with pixels."""
