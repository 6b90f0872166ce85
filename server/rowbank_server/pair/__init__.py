"""A shard as a primary and a standby, of which etcd says which is which."""
