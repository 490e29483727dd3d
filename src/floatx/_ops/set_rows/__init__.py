"""The verb that encodes rows into a QArray."""
