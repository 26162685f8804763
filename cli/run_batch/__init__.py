"""`kvrelay run-batch`: files in OpenAI's batch format, answered by the HTTP routes."""
