"""Models that other servers run. The queue is in the front, so tiers and shares still hold."""
