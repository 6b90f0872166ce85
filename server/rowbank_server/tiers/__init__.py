"""Where rows live: hot and warm memory, and RocksDB. `store.RowStore` is the way in."""
