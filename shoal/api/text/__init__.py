"""Text in and out: the tokenizer, incremental detokenisation, reasoning and tool call parsers, and grammars."""
