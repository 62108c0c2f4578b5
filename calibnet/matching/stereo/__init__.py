"""Matching one camera's image to another's, with depth from the LiDAR.

A match is a LiDAR point, with the pixel at which the second camera sees what the first sees of it.
"""
