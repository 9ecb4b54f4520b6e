"""Corruptions, baselines, metrics and statistics for evaluating a method."""
