"""Text generation: templates, grammars, stop strings, reasoning and tool calls."""
