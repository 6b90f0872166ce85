"""Reading and writing rows outside a model: table handles, and tensors that view a table."""
