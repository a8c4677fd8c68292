"""Calling an engine: buffers, streams and CUDA graphs."""
