"""Sample generations, and the trackers, which follow the files of a run and never hold it up."""
