"""Utilities for devices, batching, parallelism, files, tables and validation."""
