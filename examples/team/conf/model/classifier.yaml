# @package _global_
model: models/classifier.onnx
data: models/classifier.npz
register: classifier@candidate
