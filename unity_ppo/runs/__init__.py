"""The files of a run: its directory layout, metrics and timers."""
