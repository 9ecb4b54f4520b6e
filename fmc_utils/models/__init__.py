"""Pretrained networks, each with its own preprocessing, and their class labels."""
