"""A character-level GPT, trained with zerorng on any number of ranks. See docs/example.md."""
