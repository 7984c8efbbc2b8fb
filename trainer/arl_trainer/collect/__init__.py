"""Which episodes to roll out, how far ahead, and with which rewards."""
