"""The rules of the contract, each with its fix. `order.py` puts them in order."""
