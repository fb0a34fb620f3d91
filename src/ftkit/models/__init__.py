"""What a family of models looks like, and the parts of its forward pass that ftkit runs itself."""
