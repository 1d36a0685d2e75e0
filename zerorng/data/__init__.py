"""Data that is the same on any number of replicas and workers. See docs/randomness.md."""

from zerorng.data._loader import loader
from zerorng.data._sampler import MicrobatchSampler
from zerorng.data._seeded import SeededDataset

__all__ = ["MicrobatchSampler", "SeededDataset", "loader"]
