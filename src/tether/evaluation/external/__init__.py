"""External controllers, which Tether did not train: functions, objects and ONNX models."""
