"""rollyard as a server."""
