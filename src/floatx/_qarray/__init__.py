"""The value type: data, scales, views."""
