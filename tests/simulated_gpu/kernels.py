"""The operations that torch calls on a CUDA device, and for which the CPU has no kernel."""

from functools import partial

import torch


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    keep, forget, new, show = gates.to(input_gates.dtype).chunk(4, 1)
    cell = forget.sigmoid() * cell.to(input_gates.dtype) + keep.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, input_gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    def thirds(gates, bias):
        return (gates if bias is None else gates + bias).to(input_gates.dtype).chunk(3, 1)

    ours, theirs = thirds(input_gates, input_bias), thirds(hidden_gates, hidden_bias)
    reset, update = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    new = (ours[2] + reset * theirs[2]).tanh()
    return new + update * (hidden.to(input_gates.dtype) - new), input_gates


def _softmax(operator, x, dim, half_to_float):
    """Under autocast CUDA's softmax takes half precision and returns float32."""
    x = x.float() if half_to_float else x
    return operator.out(x, dim, False, out=x.new_empty(x.shape))


def _softmax_backward(operator, gradient, output, dim, input_dtype):
    target = {operator.out._schema.arguments[-1].name: output.new_empty(output.shape)}
    return operator.out(gradient, output, dim, output.dtype, **target).to(input_dtype)


def register():
    """They stay registered for as long as the result lives."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
    library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        for overload in (name, f"{name}.Tensor"):
            library.impl(overload, lambda *args: False, "CUDA")
    for name in ("_softmax", "_log_softmax"):
        backward = f"{name}_backward_data"
        library.impl(name, partial(_softmax, getattr(torch.ops.aten, name)), "CUDA")
        library.impl(backward, partial(_softmax_backward, getattr(torch.ops.aten, backward)), "CUDA")
    return library
