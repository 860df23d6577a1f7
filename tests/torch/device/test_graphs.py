"""CUDA graphs: a step outside the graph is exact, and one inside it is warned of."""

import pytest
import torch
from torch import nn, optim

from gradstore.torch import audit, record, restore
from tests.torch.loops import assert_equal_bits, assert_restores, loss_of, plain_step, state_of, watch

pytestmark = pytest.mark.cuda


def make():
    model = nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Dropout(0.1), nn.Linear(24, 3)).cuda()
    return model, optim.AdamW(model.parameters(), capturable=True)


def captured(model, optimizer, with_step):
    """After a step to warm up, on a side stream, as PyTorch asks."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        plain_step(model, optimizer)
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss_of(model).backward()
        if with_step:
            optimizer.step()
    return graph


def test_a_graph_of_the_forward_and_backward_pass_is_recorded_exactly(store):
    model, optimizer = make()
    states, replay = watch(model, optimizer), torch.cuda.CUDAGraph.replay
    with record(store, "run", model, optimizer):
        graph = captured(model, optimizer, with_step=False)
        for _ in range(5):
            graph.replay()
            optimizer.step()
    assert_restores(store, make, states, [6])
    assert torch.cuda.CUDAGraph.replay is replay


@pytest.mark.parametrize("is_captured_first", [False, True])
def test_a_step_inside_a_graph_is_warned_of_and_later_steps_restore(store, is_captured_first):
    model, optimizer = make()
    graph = is_captured_first and captured(model, optimizer, with_step=True)
    with record(store, "run", model, optimizer):
        with pytest.warns(UserWarning, match="a CUDA graph updates the weights") as caught:
            (graph := graph or captured(model, optimizer, with_step=True)).replay()
        graph.replay()
        for _ in range(2):
            plain_step(model, optimizer)
    assert len([each for each in caught if "CUDA graph" in str(each.message)]) == 1
    fresh = make()
    assert restore(store, "run", *fresh).exact
    assert_equal_bits(state_of(*fresh), state_of(model, optimizer))


def test_backward_norms_and_logs_inside_a_graph_are_warned_of(store):
    model, optimizer = make()
    with record(store, "run", model, optimizer, backward=True) as recorder:
        with pytest.warns(UserWarning, match="cannot see a backward pass inside a CUDA graph"):
            graph = captured(model, optimizer, with_step=False)
        with (
            pytest.warns(UserWarning, match="does nothing inside a CUDA graph"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            recorder.log(loss=model[0].bias.sum())
        graph.replay()
        optimizer.step()
    assert audit(store, "run").replayed == 2


def test_a_model_that_torch_compile_puts_into_graphs_is_recorded_exactly(store):
    model, optimizer = make()
    states, compiled = watch(model, optimizer), torch.compile(model, mode="reduce-overhead")
    with record(store, "run", compiled, optimizer):
        for _ in range(6):
            torch.compiler.cudagraph_mark_step_begin()
            plain_step(compiled, optimizer)
    assert_restores(store, make, states, [6])
