"""Starting engines, on this machine or on Ray, and keeping them running."""
