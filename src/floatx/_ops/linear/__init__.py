"""The verbs that multiply by quantised weights."""
