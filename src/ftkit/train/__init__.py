"""Running a recipe: the start of a run, the one loop, and what it reports."""
