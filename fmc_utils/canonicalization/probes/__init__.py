"""Probes: small fitted energies for rotation, color and contrast."""
