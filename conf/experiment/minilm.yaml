# @package _global_
# python -m trtflow experiment=minilm
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
precision: fp16
dims:
  batch_size: [1, 8, 32]
  sequence_length: [8, 128, 256]
