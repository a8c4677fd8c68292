"""ONNX Runtime's fused operators and those of ai.onnx.ml, written as standard ones."""
