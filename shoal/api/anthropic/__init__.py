"""The request and response formats of Anthropic's Messages API."""
