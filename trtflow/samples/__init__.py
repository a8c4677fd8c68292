"""The inputs that an engine is checked and timed on: the user's, and generated ones."""
