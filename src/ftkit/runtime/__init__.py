"""The process: its device, its peers, its terminal and how it ends."""
