"""Trying an environment or a policy outside training: what `arl check-env`, `arl play` and `arl eval` do."""
