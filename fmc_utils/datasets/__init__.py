"""Data sets of images, 3D objects and videos, and their download."""
