"""The request model and response writer of each generation route."""
