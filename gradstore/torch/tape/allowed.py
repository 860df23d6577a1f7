"""The allow-list: the ATen operators that a tape may run. None of them touches a file, the network or pickle.

A name also allows its in-place form `name_`, its `name_backward` and its `_foreach_name`, with all their overloads.
Operators that make views are absent, because a tape describes each view by its shape and strides. `bincount` and
`repeat_interleave` are absent because the size of their result cannot be bounded before they run.
"""

import re

_CREATION = """
    arange empty empty_like empty_permuted empty_strided eye full full_like linspace logspace new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like scalar_tensor tril_indices triu_indices zeros
    zeros_like blackman_window hamming_window hann_window
"""
_RANDOM = """
    bernoulli binomial cauchy exponential geometric log_normal multinomial native_dropout normal poisson rand rand_like
    randint randint_like randn randn_like random randperm rrelu_with_noise uniform _sample_dirichlet _dirichlet_grad
    _standard_gamma _standard_gamma_grad _fused_dropout _masked_scale
"""
_ELEMENTWISE = """
    abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min complex conj_physical copysign cos cosh
    deg2rad digamma div eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod frac frexp ge gt heaviside
    hypot i0 igamma igammac isinf isnan isneginf isposinf ldexp le lerp lgamma log log10 log1p log2 logaddexp logaddexp2
    logical_and logical_not logical_or logical_xor logit lt maximum minimum mul mvlgamma nan_to_num ne neg nextafter
    polar polygamma pow rad2deg reciprocal remainder round rsqrt rsub sgn sign signbit sin sinc sinh special_entr
    special_erfcx special_i0e special_i1 special_i1e special_log_ndtr special_ndtri special_xlog1py special_zeta sqrt
    sub tan tanh trunc where xlogy _conj_physical __lshift__ __rshift__ _amp_foreach_non_finite_check_and_unscale
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
"""
_ACTIVATIONS = """
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_sigmoid_forward mish relu
    sigmoid silu softplus softshrink threshold _prelu_kernel _log_softmax _log_softmax_backward_data _safe_softmax
    _softmax _softmax_backward_data
"""
_REDUCTIONS = """
    all amax amin aminmax any argmax argmin bucketize count_nonzero cummax cummin cumprod cumsum dist histc isin
    kthvalue linalg_vector_norm logcumsumexp logsumexp max mean median min mode nanmedian nansum norm prod renorm
    searchsorted sort std std_mean sum topk trace var var_mean unique_consecutive unique_dim _unique _unique2
"""
_MOVEMENT = """
    block_diag cat channel_shuffle clone col2im constant_pad_nd copy diag_embed diagonal_backward diagonal_scatter
    embedding embedding_dense_backward fill flip gather im2col index index_add index_copy index_fill index_put
    index_reduce index_select masked_fill masked_scatter masked_select nonzero pixel_shuffle pixel_unshuffle
    reflection_pad1d reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d
    resize resize_as roll rot90 scatter scatter_add scatter_reduce select_backward select_scatter slice_backward
    slice_scatter stack take tril triu unfold_backward zero _embedding_bag _embedding_bag_forward_only
    _embedding_bag_per_sample_weights_backward _index_put_impl _pack_padded_sequence _to_copy _unsafe_index
    _unsafe_index_put
"""
_LINEAR_ALGEBRA = """
    addbmm addmm addmv addr baddbmm bmm cholesky cholesky_inverse cholesky_solve dot linalg_cholesky_ex linalg_cross
    linalg_eig linalg_inv_ex linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_qr
    linalg_solve_triangular mm mv vdot _addmm_activation _cdist_backward _cdist_forward _euclidean_dist _fft_c2c
    _fft_c2r _fft_r2c _grouped_mm _int_mm _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd
    _pdist_backward _pdist_forward _scaled_mm _trilinear
"""
_LAYERS = """
    adaptive_max_pool2d adaptive_max_pool3d affine_grid_generator avg_pool2d avg_pool3d convolution cudnn_batch_norm
    grid_sampler_2d grid_sampler_3d max_pool2d_with_indices max_pool3d_with_indices max_unpool2d max_unpool3d
    mkldnn_rnn_layer native_batch_norm native_group_norm native_layer_norm upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d _cudnn_rnn _fused_rms_norm _native_batch_norm_legit
    _native_multi_head_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_for_cpu _thnn_fused_gru_cell _thnn_fused_lstm_cell
    _thnn_fused_lstm_cell_backward_impl _transformer_encoder_layer_fwd _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d _weight_norm_interface
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss multi_margin_loss multilabel_margin_loss
    multilabel_margin_loss_forward nll_loss nll_loss_forward nll_loss2d nll_loss2d_forward smooth_l1_loss
    soft_margin_loss _ctc_loss
"""
_GROUPS = _CREATION, _RANDOM, _ELEMENTWISE, _ACTIVATIONS, _REDUCTIONS, _MOVEMENT, _LINEAR_ALGEBRA, _LAYERS, _LOSSES
NAMES = frozenset(" ".join(_GROUPS).split())


def base_name(name: str) -> str:
    """The name without the marks of its in-place, backward or list form."""
    return re.sub(r"^_foreach_|_backward$|(?<!_)_$", "", name)


def is_allowed(name: str) -> bool:
    return name in NAMES or base_name(name) in NAMES
