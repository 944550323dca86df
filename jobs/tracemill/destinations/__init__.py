"""The places that a dataset is published to."""
