"""A simulated accelerator, and zerorng's tests on it. docs/simulated-device.md describes it."""
