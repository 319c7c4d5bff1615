"""The worker pool that runs episodes, and the process that runs the fleet."""
