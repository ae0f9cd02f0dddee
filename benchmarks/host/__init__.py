"""What the host costs, beside a stand-in device that only takes the time of an H100."""
