"""`kvrelay bench`: load against kvrelay or any OpenAI-style server."""
