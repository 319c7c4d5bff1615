"""Talks to llm-d as the scheduler: its Endpoint Picker, its endpoints file, and the fallback for when it fails."""
