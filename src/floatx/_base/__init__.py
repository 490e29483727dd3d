"""What every layer shares: errors, dtypes, and the interface of the back ends."""
