"""A simulated Unity player: small scenes that implement the ML-Agents protocol without Unity."""
