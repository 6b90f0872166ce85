"""Tables in other people's formats: reading them into the shards, and writing them out."""
