"""What every layer shares: records, errors, seeds, ranks and safe output."""
