"""One HTML page that compares runs. It imports no ML library."""
