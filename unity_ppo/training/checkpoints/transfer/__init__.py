"""Transfers a checkpoint's weights to networks with changed sensors, actions or layer widths."""
