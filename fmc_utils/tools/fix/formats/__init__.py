"""Editors for each image file format, and for the metadata blocks that the formats share."""
