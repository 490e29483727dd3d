"""The verb that pools rows."""
