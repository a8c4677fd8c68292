"""One rewrite a file. Each has `ROOTS`, the operators that a match ends in, and `replace`."""
