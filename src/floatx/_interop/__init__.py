"""Other libraries' arrays, devices, outputs and threads."""
