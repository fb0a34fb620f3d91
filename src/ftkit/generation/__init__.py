"""The one generation engine. It runs on the network that trains, so on any layout and with live adapters."""
