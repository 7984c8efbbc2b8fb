"""The training loop, the SFT warm-up, and the parts that they are built from."""
