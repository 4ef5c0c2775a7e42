"""Text in and out: tokenizer, chat template, streaming detokeniser and stop strings."""
