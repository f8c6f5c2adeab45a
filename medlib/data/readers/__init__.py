"""From files as people and publishers keep them to a manifest."""
