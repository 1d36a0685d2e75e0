"""The commands of `python -m zerorng`. Each module has `add_commands(subparsers)`."""
