"""`shoal bench`: a load generator for any server of OpenAI's completions API."""
