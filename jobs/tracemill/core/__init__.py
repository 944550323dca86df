"""What every layer shares: errors, limits, records, hashing and templates."""
