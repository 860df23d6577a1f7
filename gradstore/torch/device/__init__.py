"""Record and replay on a GPU: kernels that hash tensors where they lie, CUDA graphs, and the placement of a replay."""
