"""Encoders that learn without reward."""
