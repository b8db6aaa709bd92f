"""The built-in operators. They use only what `davsim` exports, like any other plugin."""
