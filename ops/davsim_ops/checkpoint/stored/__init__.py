"""What a checkpoint holds: its files, its configuration, and which tensors are weights."""
