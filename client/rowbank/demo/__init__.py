"""`rowbank demo`: train a small click model whose embedding tables live on shard servers."""
