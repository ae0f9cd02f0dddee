"""From a trace to verdicts and a configuration."""
