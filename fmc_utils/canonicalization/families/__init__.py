"""Transformation families, which map an image and parameters to candidates."""
