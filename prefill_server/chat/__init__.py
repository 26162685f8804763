"""Conversations: what the template is given, and the thinking and tool calls in an answer."""
