"""The manifest: the one source of the CRD, the JSON Schema and the field reference."""
