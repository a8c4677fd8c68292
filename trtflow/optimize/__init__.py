"""Rewriting a graph into a form that gives the same answers and runs faster."""
