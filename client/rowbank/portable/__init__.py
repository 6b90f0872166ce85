"""What a localized model is made of. Nothing in this package imports more than torch."""
