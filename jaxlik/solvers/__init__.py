"""The safeguarded solver and its verdict, and the quick path for batches of easy problems."""
