"""Runs environments, in this process or in workers. Imports no torch, so that a worker starts quickly."""
