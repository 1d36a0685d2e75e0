"""Checkpoints that load on any number of ranks. docs/checkpoint-format.md describes the files."""
