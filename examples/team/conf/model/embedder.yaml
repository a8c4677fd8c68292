# @package _global_
model: models/embedder.onnx
data: models/embedder.npz
register: embedder@candidate
size_gate: {limit_mb: 5}
