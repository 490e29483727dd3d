"""Plans a conversion to the byte, and carries it out so that it can resume."""
