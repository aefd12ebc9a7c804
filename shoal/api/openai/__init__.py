"""The OpenAI API's request and response formats, whether they come over HTTP or as rows of a batch file."""
