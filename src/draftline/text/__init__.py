"""Text in and out: tokenizer, chat template, detokeniser, stops and output parser."""
