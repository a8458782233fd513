"""Label tables: finding one, splitting it into cells, choosing its columns, finding its images, and listing them."""
