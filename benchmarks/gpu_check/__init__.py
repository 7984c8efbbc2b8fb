"""`make gpu-check`: everything worth knowing from a first hour on a GPU, in the order of its worth."""
