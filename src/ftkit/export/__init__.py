"""Writing what was trained in the formats that other programs serve."""
