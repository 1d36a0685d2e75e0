"""Dropout whose mask does not depend on how a tensor is split, and is never stored."""

from zerorng.nn._dropout import Dropout, dropout, replace_dropout

__all__ = ["Dropout", "dropout", "replace_dropout"]
