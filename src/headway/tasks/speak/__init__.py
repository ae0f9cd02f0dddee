"""Text in and audio out. Its modules need the speech extra, so they are imported late."""
