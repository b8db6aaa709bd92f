"""What `checkpoint -o` makes: the calls' inputs, the manifest, and the saved tensors."""
