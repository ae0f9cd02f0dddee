"""Batch jobs and their files, kept in the state folder."""
