"""Record and replay on a GPU: hashing kernels, CUDA graphs, and the devices and switches of a replay."""
