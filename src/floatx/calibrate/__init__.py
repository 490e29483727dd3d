"""What needs a running model: statistics, the choice of types, and evaluation."""
