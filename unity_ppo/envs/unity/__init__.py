"""Unity players and the editor, over ML-Agents' gRPC protocol."""
