"""From rows to padded, masked batches."""
