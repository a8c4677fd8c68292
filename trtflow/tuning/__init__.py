"""The search for the fastest engine inside an accuracy budget."""
