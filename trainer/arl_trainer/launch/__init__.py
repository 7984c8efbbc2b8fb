"""What happens before the first step: checks, sizing, the smoke run and the servers."""
