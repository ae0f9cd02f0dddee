"""Text into a decoder and out of it: templates, grammars, stops, reasoning and tool calls."""
