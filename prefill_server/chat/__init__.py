"""Chat: template rendering, tool-call grammars, and parsing of reasoning and tool calls."""
