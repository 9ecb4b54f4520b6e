"""Notebook execution, run profiles and the result cache."""
