"""A short test of trtflow on the user's own GPU and library."""
