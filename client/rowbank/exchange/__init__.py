"""One step's traffic: input distribution, lookup, output gathering and gradients."""
