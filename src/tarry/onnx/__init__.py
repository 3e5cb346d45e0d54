"""ONNX models as compiled functions."""
