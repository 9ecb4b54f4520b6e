"""Viewpoint-invariant adversarial training (VIAT)."""
