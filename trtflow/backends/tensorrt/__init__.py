"""The only code that imports TensorRT."""
