"""Distil a teacher model into a training dataset from one manifest."""

__version__ = "0.1.0"
