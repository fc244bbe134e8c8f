"""Reading datasets: configs, columns, the manifest and `load`."""
