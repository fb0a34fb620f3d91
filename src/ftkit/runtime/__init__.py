"""The process and its peers: the device, process groups, collectives, logging, signals, exit statuses, the launcher."""
