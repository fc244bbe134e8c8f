"""What makes the files in `results/` and the bundled assets, and turns results into tables."""
