"""Stored tables: finding, placing and creating them, and reaching their rows directly."""
