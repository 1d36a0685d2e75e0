from tests.rng.conftest import unseeded

__all__ = ["unseeded"]
