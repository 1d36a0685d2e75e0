"""Fine-tuning a pretrained language model with zerorng's Trainer."""
