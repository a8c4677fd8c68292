"""Processes, locks, files, secrets and GPUs. Nothing here knows of models."""
