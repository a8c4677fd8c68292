"""PyTorch models. `source` and `checking` import no torch; the others run where it is loaded."""
