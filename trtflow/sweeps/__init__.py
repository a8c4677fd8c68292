"""Runs that are made of other runs: sweeps, tuning and reproducing."""
