"""Running a small transformer without PyTorch: a checkpoint becomes a cached ONNX graph, run by ONNX Runtime."""
