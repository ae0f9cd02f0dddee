"""What each command tells, in a terminal and as a page."""
