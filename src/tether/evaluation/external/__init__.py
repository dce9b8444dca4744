"""Controllers that Tether did not train: functions, objects and ONNX models."""
