"""Engines for places that have no trtflow."""
