"""The formats and their traits."""
