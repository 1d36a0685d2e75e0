"""Communication between ranks."""

from zerorng.comm._bounded import BoundedCommunicator

__all__ = ["BoundedCommunicator"]
