"""Files to rows, one module for each kind of file. Values stay as they were typed."""
