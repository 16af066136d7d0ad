"""ONNX and JSON export of policies, compatibility checks for Unity, and inference."""
