"""Text and tokens: tokenizing, chat templates, structured output, reasoning and tool calls."""
