"""Questions to a whole run: which calls are meant, and how a change spreads through them."""
