"""A user's function as a graph that can be checked, mended and run in other precisions."""
