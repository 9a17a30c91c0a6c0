"""Runners carry out plans on a model."""
