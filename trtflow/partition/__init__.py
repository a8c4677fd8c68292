"""Models that a backend can take only in parts."""
