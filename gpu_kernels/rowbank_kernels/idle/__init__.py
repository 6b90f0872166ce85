"""What torch's optimizers do to a row while it has no gradient (docs/architecture.md)."""
