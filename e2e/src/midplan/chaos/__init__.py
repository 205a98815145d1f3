"""Faults, the witness that times them, and a fault proxy for the API server."""
