"""Canonicalization: families, energies, searches, and the function that joins them."""
