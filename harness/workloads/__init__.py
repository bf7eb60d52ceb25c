"""What is run: models, prompts and tokenizers."""
