"""One optimizer's gradients on one rank. Nothing here decides when ranks communicate."""
