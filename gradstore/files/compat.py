"""The private names that PyTorch, NumPy and Python write into pickles.

They are only compared with the text in a file, and never imported. Old files keep their names, so none can be removed.
"""

MODULE_ALIASES = {"__builtin__": "builtins", "pathlib._local": "pathlib", "numpy._core": "numpy.core"}

ENCODE_TEXT = "_codecs.encode"  # pickle protocols before 3 write bytes as a call of this function
NUMPY_ARRAY = "_reconstruct"
NUMPY_ARRAY_FROM_BUFFER = "_frombuffer"
MODULE_VERSIONS = "_metadata"  # an attribute of a state dict

TORCH_BUILDERS = {
    "_get_layout": "layout",
    "_rebuild_tensor": "tensor",
    "_rebuild_tensor_v2": "tensor",
    "_rebuild_tensor_v3": "tensor with dtype",
    "_rebuild_parameter": "wrapped tensor",
    "_rebuild_parameter_with_state": "wrapped tensor",
    "_rebuild_device_tensor_from_cpu_tensor": "wrapped tensor",
    "_rebuild_device_tensor_from_numpy": "wrapped tensor",
    "_rebuild_from_type": "tensor subclass",
    "_rebuild_from_type_v2": "tensor subclass",
    "_rebuild_qtensor": "quantized tensor",
    "_rebuild_sparse_tensor": "sparse tensor",
}
"""What each of these functions of PyTorch builds."""
