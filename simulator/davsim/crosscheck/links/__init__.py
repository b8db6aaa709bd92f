"""Links between calls: each operand is followed to the call that wrote it."""
