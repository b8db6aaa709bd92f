"""What the quantised matmuls share. It exports nothing: import from the module that defines."""
