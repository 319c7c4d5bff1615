"""llm-d as the scheduler: its Endpoint Picker, its endpoints file, and falling back when it fails."""
