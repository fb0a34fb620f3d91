"""The commands of `ftkit`, one file each."""
