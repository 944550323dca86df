"""The Kubernetes operator that takes a TraceDataset through its Jobs."""
