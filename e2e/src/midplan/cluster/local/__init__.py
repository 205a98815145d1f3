"""The local back end: a real control plane as processes on a private loopback address."""
