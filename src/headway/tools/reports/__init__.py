"""Each command's report, for a terminal, as JSON and as HTML."""
