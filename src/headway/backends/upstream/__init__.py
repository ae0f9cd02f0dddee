"""Models that other servers run. Their queue is here, so that tiers and shares still hold."""
