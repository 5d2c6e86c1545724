"""The processor: folds the tape into deltas, and joins the two into records."""
