"""The cluster that `rb.connect` and `rb.local_cluster` return, and its figures."""
