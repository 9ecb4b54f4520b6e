"""Energies, which map each image to one number; lower is more typical."""
