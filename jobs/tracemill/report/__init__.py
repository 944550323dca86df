"""What a run dropped, for people: one HTML page, a listing and a Parquet file."""
