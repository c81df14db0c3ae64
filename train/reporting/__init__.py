"""Where the figures of a run go: its log, its curves and experiment trackers."""
