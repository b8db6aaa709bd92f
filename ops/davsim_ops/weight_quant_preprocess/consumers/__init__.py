"""What the matmul that reads the outputs makes of them."""
