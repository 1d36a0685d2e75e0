"""`make gpu-check` and `make gpu-bench`: proving and timing zerorng on one machine, with real torchrun jobs."""
