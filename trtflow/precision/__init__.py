"""Rewriting a graph in a lower precision."""
