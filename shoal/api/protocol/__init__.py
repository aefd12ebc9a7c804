"""What the OpenAI and Anthropic APIs share: reading a body, handling a request, and the status of an error."""
