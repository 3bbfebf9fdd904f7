"""The host's side of each maker's GPUs, against mocks that have the signatures of torch's own modules."""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from longstride.errors import LongstrideError
from longstride.kernels.select import select_kernels
from longstride.parallel.groups import NEVER, distributed_groups
from longstride.platform.gpus import GPUS, find_gpu_platform
from longstride.platform.memory import Memory

triton = pytest.importorskip("triton")

GB = 2**30
FUNCTIONS = ("is_available", "current_device", "set_device", "get_device_properties", "mem_get_info", "memory_reserved")
FUNCTIONS += ("empty_cache", "synchronize", "stream", "current_stream")


@pytest.fixture
def plug(monkeypatch):
    """Makes the second card of a maker the current one, and returns the mock of its module."""

    def plug(kind, shared=101_376, **facts):
        real, api = getattr(torch, kind), mock.Mock(spec=[])
        for other in GPUS:
            monkeypatch.setattr(getattr(torch, other), "is_available", lambda: False)
        for name in (*FUNCTIONS, "Stream", graph := f"{kind.upper()}Graph"):
            spec = getattr(real, name)
            made = mock.create_autospec(spec) if name in FUNCTIONS else mock.Mock()
            api.attach_mock(made, name)
            monkeypatch.setattr(real, name, made)
            if name == graph:
                made.return_value = api.graph = mock.create_autospec(spec, instance=True)
            elif name == "Stream":
                api.current_stream.return_value = mock.create_autospec(spec, instance=True)
        usual = {"cuda": {"major": 8, "minor": 6, "multi_processor_count": 84}, "xpu": {"gpu_subslice_count": 32}}
        api.get_device_properties.return_value = SimpleNamespace(
            name="Card", total_memory=8 * GB, **usual[kind] | facts
        )
        api.current_device.return_value, api.stream.return_value = 1, mock.MagicMock()
        utils = SimpleNamespace(get_device_properties={1: {"max_shared_mem": shared}}.get)
        monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils)))
        monkeypatch.setitem(triton.backends.backends, "intel", None)
        monkeypatch.setattr(triton, "__version__", "3.7.2")
        monkeypatch.setattr("longstride.kernels.triton.base.INTERPRETED", False)
        return api

    zeros = torch.zeros  # a mocked card has no memory, and cannot pin the host's
    monkeypatch.setattr(torch, "zeros", lambda *shape, device=None, pin_memory=False, **rest: zeros(*shape, **rest))
    with mock.patch.dict(os.environ):
        yield plug


def new_kernels(device="auto"):
    return select_kernels(device, torch.bfloat16, None)


@pytest.mark.parametrize("kind", GPUS)
def test_a_step_compiles_and_loads_before_it_is_recorded_into_the_shared_pool(plug, kind):
    api = plug(kind)
    kernels, seen = new_kernels(), []
    assert kernels.device == torch.device(kind, 1) and find_gpu_platform("cpu") is None
    api.set_device.assert_called_with(kernels.device)

    def step():
        recording = api.graph.capture_begin.call_count - api.graph.capture_end.call_count
        seen.append((kernels.gpu._compiling, recording))

    for pool in (None, api.graph.pool.return_value):
        kernels.capture(step)()
        assert api.graph.capture_begin.call_args.args == (pool,)
    assert seen == [(True, 0), (False, 0), (False, 1)] * 2 and api.graph.replay.call_count == 2
    api.stream.assert_called_with(api.Stream.return_value)


@pytest.mark.parametrize("kind", GPUS)
def test_a_download_waits_for_its_own_event(plug, kind, monkeypatch):
    api, empty, events = plug(kind), torch.empty, [mock.Mock(), mock.Mock()]
    kernels, target = new_kernels(kind), torch.zeros(3, dtype=torch.int32)
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory, **options: empty(*shape, **options))
    monkeypatch.setattr(torch, "Event", mock.Mock(side_effect=events))
    monkeypatch.setattr(torch.accelerator, "current_stream", {1: "stream"}.get)

    def download(*values):
        kernels.upload(target, np.array(values, np.int32))
        return kernels.download(target)

    first, second = download(1, 2, 3), download(4, 5, 6)
    assert not events[0].synchronize.called
    early, third = first(), download(7, 8, 9)  # it takes the first one's memory and event
    assert [event.synchronize.call_count for event in events] == [1, 0]
    assert [x.tolist() for x in (early, second(), third())] == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert events[0].record.call_args_list == [mock.call("stream")] * 2 and not api.synchronize.called


@pytest.mark.parametrize(
    ("kind", "facts", "kilobytes", "tuned", "fp8", "options"),
    [
        ("cuda", {"major": 8, "minor": 0}, 163, False, False, {"maxnreg"}),
        ("cuda", {"major": 8, "minor": 6}, 99, False, False, {"maxnreg"}),
        ("cuda", {"major": 8, "minor": 9}, 99, False, True, {"maxnreg"}),
        ("cuda", {"major": 9, "minor": 0}, 227, True, True, {"maxnreg", "launch_pdl"}),
        ("cuda", {"major": 10, "minor": 0}, 227, False, True, {"maxnreg", "launch_pdl"}),
        ("cuda", {"major": 12, "minor": 0}, 99, False, True, {"maxnreg", "launch_pdl"}),
        ("cuda", {"major": 15, "minor": 1}, 999, False, True, {"maxnreg", "launch_pdl"}),
        ("xpu", {}, 384, False, False, {"num_warps"}),
    ],
)
def test_only_hopper_takes_tuned_tiles_and_a_card_gets_only_what_it_has(
    plug, kind, facts, kilobytes, tuned, fp8, options
):
    plug(kind, kilobytes * 1024, **facts)
    gpu, kernel = new_kernels().gpu, mock.Mock()
    gpu.launch(kernel, (1,), **gpu.register_limit(8))
    assert (gpu.fits_hopper_tiles, gpu.has_fp8) == (tuned, fp8)
    assert kernel.run.call_args.kwargs.keys() == {"grid", "warmup", "enable_fp_fusion"} | options


def test_a_card_or_a_triton_that_cannot_work_is_named(plug, monkeypatch):
    plug("cuda", major=7, minor=5)
    with pytest.raises(LongstrideError, match=r"capability 7\.5.*--device cpu"):
        new_kernels()
    with pytest.raises(LongstrideError, match="cannot use --device xpu"):
        new_kernels("xpu")
    plug("xpu")
    monkeypatch.setattr(triton, "__version__", "3.7.0")
    with pytest.raises(LongstrideError, match=r"triton-xpu 3\.7\.1.*this is Triton 3\.7\.0"):
        new_kernels()
    monkeypatch.setattr(triton, "__version__", "3.8.0")
    del triton.backends.backends["intel"]
    with pytest.raises(LongstrideError, match="triton-xpu"):
        new_kernels()


def test_a_kernel_that_is_too_large_for_the_card_is_named(plug):
    plug("cuda")
    kernel = mock.Mock(__name__="_recur")
    kernel.run.side_effect = triton.OutOfResources(147_456, 101_376, "shared memory")
    with pytest.raises(LongstrideError, match=r"_recur needs more shared memory.*147456 against 101376"):
        new_kernels().gpu.launch(kernel, (1,))


def test_an_intel_card_fuses_no_multiply_add_by_itself(plug):
    plug("xpu")
    new_kernels()
    assert os.environ["TRITON_DEFAULT_FP_FUSION"] == "0"


@pytest.mark.parametrize(("reported", "free"), [((5 * GB, 8 * GB), 5), ((8 * GB, 8 * GB), 7), (RuntimeError(), 3)])
def test_an_intel_cards_free_memory_whatever_its_driver_reports(plug, reported, free, monkeypatch):
    api = plug("xpu")
    api.mem_get_info.side_effect, api.memory_reserved.return_value = [reported], GB
    monkeypatch.setattr("longstride.platform.gpus.host_memory", lambda: Memory(3 * GB, 16 * GB))
    assert new_kernels().memory() == (free * GB, 8 * GB)


@pytest.mark.parametrize(("kind", "side_stream"), [("cuda", True), ("xpu", False)])
def test_collectives_of_each_maker(kind, side_stream, tmp_path, monkeypatch):
    """Gloo does the work, and so checks the arguments: all back ends share one binding."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, zeros, asked = dist.FileStore(str(tmp_path / "store"), 1), torch.zeros, []

    def new_group(store, rank, size, options):
        assert options._timeout == NEVER
        gloo = dist.ProcessGroupGloo(store, rank, size)

        def gather(output, x, options):
            asked.append(options.asyncOp)
            work = gloo._allgather_base(output, x, options)
            return work if options.asyncOp else (work.wait(), None)[1]

        return SimpleNamespace(_allgather_base=gather)

    new_group.Options = dist.ProcessGroupGloo._Options
    monkeypatch.setattr(dist, f"ProcessGroup{GPUS[kind].collectives.upper()}", new_group, raising=False)
    monkeypatch.setattr(dist, "is_xccl_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", lambda *shape, device: zeros(*shape))
    peers, _ = distributed_groups(store, torch.device(kind, 0), 0, 1, 1)
    assert peers.move(torch.tensor([[1.0, 2.0]])).tolist() == [[1, 2]] and set(asked) == {side_stream}
