"""ONNX Runtime's fused operators, written as standard ones."""
