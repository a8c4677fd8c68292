"""From what a user types to a finished run."""
