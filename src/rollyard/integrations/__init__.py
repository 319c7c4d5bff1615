"""rollyard under other people's trainers. See docs/integrations.md."""
