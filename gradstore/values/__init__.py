"""What users put: trees of arrays and scalars, in any framework; knows no codec and no block."""
