"""Finding a data set's splits, drawing a holdout, and keeping what is scored apart from what is trained on."""
