"""The oracle: every primitive in plain NumPy, written to be right rather than fast."""
