"""`audit`: what a backbone's features tell of the data: wrong labels and near-duplicates."""
