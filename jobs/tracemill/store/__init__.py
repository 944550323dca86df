"""Storage: objects in a folder or bucket, and the records kept in them."""
