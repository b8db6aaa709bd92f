"""Why two storages differ: the search for a fault that reproduces the actual bytes."""
