"""The learning algorithms, their optimisers and their reward signals."""
