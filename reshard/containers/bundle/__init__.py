"""TensorFlow's tensor bundles: an index, and the data files that it points into."""
