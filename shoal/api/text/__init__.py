"""Text in and out: tokenizer, detokenizer, tool-call parsing and grammars."""
