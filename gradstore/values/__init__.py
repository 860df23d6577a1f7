"""The values that users put: trees of arrays and scalars, in any framework. Independent of codecs and blocks."""
