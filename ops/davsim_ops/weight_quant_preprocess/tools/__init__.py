"""The op's Python function and its commands, which are built on the model of upstream."""
