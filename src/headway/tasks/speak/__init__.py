"""Text to speech. Modules that need the speech extra are imported when a voice loads."""
