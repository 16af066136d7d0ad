"""Extrinsic and intrinsic reward signals."""
