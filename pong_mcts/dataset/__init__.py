"""The dataset: schema, builder, folder layout and loading."""
