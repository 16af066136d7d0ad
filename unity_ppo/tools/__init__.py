"""The auxiliary commands: evaluation, reports, sweeps and config generation."""
