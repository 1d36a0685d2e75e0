"""Optimizer classes that zerorng does not know: finding out how one may be sharded, running it, and saving it."""
