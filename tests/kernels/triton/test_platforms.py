"""Tests the host's side of each maker's GPUs, against mocks that have the signatures of torch's own modules."""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from longstride.errors import LongstrideError
from longstride.kernels.select import select_kernels
from longstride.parallel.groups import PROCESS_GROUP_TIMEOUT, create_distributed_groups
from longstride.platform.gpus import GPU_PLATFORMS, find_gpu_platform
from longstride.platform.memory import Memory

triton = pytest.importorskip("triton")

GB = 2**30
DEVICE_INDEX = 1
DEFAULT_PROPERTIES = {
    "cuda": {"major": 8, "minor": 6, "multi_processor_count": 84},
    "xpu": {"gpu_subslice_count": 32},
}
MOCKED_FUNCTIONS = [
    "is_available",
    "current_device",
    "set_device",
    "get_device_properties",
    "mem_get_info",
    "memory_reserved",
    "empty_cache",
    "synchronize",
    "stream",
    "current_stream",
]


def mock_torch_api(monkeypatch, kind):
    """Replaces the functions of `torch.cuda` or `torch.xpu`. The returned mock has them all, and their one `graph`."""
    module = getattr(torch, kind)
    graph_name = f"{kind.upper()}Graph"
    graph = mock.create_autospec(getattr(module, graph_name), instance=True)
    stream = mock.create_autospec(module.Stream, instance=True)

    replacements = {name: mock.create_autospec(getattr(module, name)) for name in MOCKED_FUNCTIONS}
    replacements["Stream"] = mock.Mock()
    replacements[graph_name] = mock.Mock(return_value=graph)
    api = mock.Mock(spec=[])
    for name, replacement in replacements.items():
        api.attach_mock(replacement, name)
        monkeypatch.setattr(module, name, replacement)

    api.graph = graph
    api.current_stream.return_value = stream
    api.current_device.return_value = DEVICE_INDEX
    api.stream.return_value = mock.MagicMock()
    return api


def mock_triton_driver(monkeypatch, shared_memory_bytes):
    limits_by_device = {DEVICE_INDEX: {"max_shared_mem": shared_memory_bytes}}
    driver = SimpleNamespace(utils=SimpleNamespace(get_device_properties=limits_by_device.get))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setitem(triton.backends.backends, "intel", None)
    monkeypatch.setattr(triton, "__version__", "3.7.2")
    monkeypatch.setattr("longstride.kernels.triton.base.INTERPRETED", False)


@pytest.fixture
def install_gpu(monkeypatch):
    """Gives a function that makes a maker's second GPU the current one, and returns the mock of its torch module."""

    def install_gpu(kind, shared_memory_bytes=101_376, **properties):
        for other_kind in GPU_PLATFORMS:
            monkeypatch.setattr(getattr(torch, other_kind), "is_available", lambda: False)
        api = mock_torch_api(monkeypatch, kind)
        properties = DEFAULT_PROPERTIES[kind] | properties
        api.get_device_properties.return_value = SimpleNamespace(name="Mock GPU", total_memory=8 * GB, **properties)
        mock_triton_driver(monkeypatch, shared_memory_bytes)
        return api

    zeros = torch.zeros

    def zeros_on_host(*shape, device=None, pin_memory=False, **options):
        """A mocked GPU has no memory, and cannot pin the host's."""
        return zeros(*shape, **options)

    monkeypatch.setattr(torch, "zeros", zeros_on_host)
    with mock.patch.dict(os.environ):
        yield install_gpu


def new_kernels(device="auto"):
    return select_kernels(device, torch.bfloat16, None)


@pytest.mark.parametrize("kind", GPU_PLATFORMS)
def test_the_back_end_takes_the_current_gpu(install_gpu, kind):
    api = install_gpu(kind)
    kernels = new_kernels()
    assert kernels.device == torch.device(kind, DEVICE_INDEX)
    api.set_device.assert_called_with(kernels.device)
    assert find_gpu_platform("cpu") is None


@pytest.mark.parametrize("kind", GPU_PLATFORMS)
def test_a_step_compiles_and_loads_before_it_is_recorded_into_the_shared_pool(install_gpu, kind):
    api = install_gpu(kind)
    kernels = new_kernels()
    passes = []

    def step():
        num_open_graphs = api.graph.capture_begin.call_count - api.graph.capture_end.call_count
        passes.append({"compile_only": kernels.gpu.is_compile_only, "open_graphs": num_open_graphs})

    for pool in (None, api.graph.pool.return_value):
        passes.clear()
        replay = kernels.capture(step)
        replay()
        assert api.graph.capture_begin.call_args.args == (pool,)
        assert passes == [
            {"compile_only": True, "open_graphs": 0},
            {"compile_only": False, "open_graphs": 0},
            {"compile_only": False, "open_graphs": 1},
        ]
    assert api.graph.replay.call_count == 2
    api.stream.assert_called_with(api.Stream.return_value)


@pytest.mark.parametrize("kind", GPU_PLATFORMS)
def test_a_download_waits_for_its_own_event(install_gpu, kind, monkeypatch):
    api = install_gpu(kind)
    kernels = new_kernels(kind)
    target = torch.zeros(3, dtype=torch.int32)

    empty = torch.empty
    first_event = mock.Mock()
    second_event = mock.Mock()
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory, **options: empty(*shape, **options))
    monkeypatch.setattr(torch, "Event", mock.Mock(side_effect=[first_event, second_event]))
    monkeypatch.setattr(torch.accelerator, "current_stream", {DEVICE_INDEX: "stream"}.get)

    def start_round_trip(values):
        kernels.upload(target, np.array(values, np.int32))
        return kernels.download(target)

    wait_for_first = start_round_trip([1, 2, 3])
    wait_for_second = start_round_trip([4, 5, 6])
    first_event.synchronize.assert_not_called()

    first = wait_for_first()
    wait_for_third = start_round_trip([7, 8, 9])  # it reuses the first one's memory and event
    first_event.synchronize.assert_called_once()
    second_event.synchronize.assert_not_called()

    assert first.tolist() == [1, 2, 3]
    assert wait_for_second().tolist() == [4, 5, 6]
    assert wait_for_third().tolist() == [7, 8, 9]
    assert first_event.record.call_args_list == [mock.call("stream"), mock.call("stream")]
    api.synchronize.assert_not_called()


@pytest.mark.parametrize(
    ("kind", "properties", "shared_memory_kb", "fits_hopper_tiles", "has_fp8", "launch_options"),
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
def test_only_hopper_takes_tuned_tiles_and_a_gpu_gets_only_the_features_it_has(
    install_gpu, kind, properties, shared_memory_kb, fits_hopper_tiles, has_fp8, launch_options
):
    install_gpu(kind, shared_memory_kb * 1024, **properties)
    gpu = new_kernels().gpu
    assert gpu.fits_hopper_tiles == fits_hopper_tiles
    assert gpu.has_fp8 == has_fp8

    kernel = mock.Mock()
    gpu.launch(kernel, (1,), **gpu.register_limit(8))
    assert kernel.run.call_args.kwargs.keys() == {"grid", "warmup", "enable_fp_fusion"} | launch_options


@pytest.mark.parametrize(("kind", "expected_pushes"), [("cuda", [mock.call("layer {0}")]), ("xpu", [])])
def test_a_trace_range_is_an_nvtx_range_on_cuda_alone(install_gpu, kind, expected_pushes, monkeypatch):
    install_gpu(kind)
    nvtx = mock.Mock()
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", nvtx.push)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", nvtx.pop)

    with new_kernels().trace_range("layer {0}"):
        assert nvtx.push.call_args_list == expected_pushes
        nvtx.pop.assert_not_called()
    assert nvtx.pop.call_count == len(expected_pushes)


def test_an_old_or_missing_gpu_is_refused_by_name(install_gpu):
    install_gpu("cuda", major=7, minor=5)
    with pytest.raises(LongstrideError, match=r"capability 7\.5.*--device cpu"):
        new_kernels()
    with pytest.raises(LongstrideError, match="cannot use --device xpu"):
        new_kernels("xpu")


def test_a_triton_that_cannot_drive_an_intel_gpu_is_refused_by_name(install_gpu, monkeypatch):
    install_gpu("xpu")
    monkeypatch.setattr(triton, "__version__", "3.7.0")
    with pytest.raises(LongstrideError, match=r"triton-xpu 3\.7\.1.*this is Triton 3\.7\.0"):
        new_kernels()

    monkeypatch.setattr(triton, "__version__", "3.8.0")
    del triton.backends.backends["intel"]
    with pytest.raises(LongstrideError, match="triton-xpu"):
        new_kernels()


def test_a_kernel_that_is_too_large_for_the_gpu_is_named(install_gpu):
    install_gpu("cuda")
    kernel = mock.Mock(__name__="large_kernel")
    kernel.run.side_effect = triton.OutOfResources(147_456, 101_376, "shared memory")
    with pytest.raises(LongstrideError, match=r"large_kernel needs more shared memory.*147456 against 101376"):
        new_kernels().gpu.launch(kernel, (1,))


def test_fp_fusion_is_off_by_default_on_an_intel_gpu(install_gpu):
    install_gpu("xpu")
    new_kernels()
    assert os.environ["TRITON_DEFAULT_FP_FUSION"] == "0"


@pytest.mark.parametrize(
    ("driver_report", "free_gb"),
    [((5 * GB, 8 * GB), 5), ((8 * GB, 8 * GB), 7), (RuntimeError(), 3)],
)
def test_an_intel_gpus_free_memory_is_right_whatever_its_driver_reports(
    install_gpu, driver_report, free_gb, monkeypatch
):
    api = install_gpu("xpu")
    api.mem_get_info.side_effect = [driver_report]
    api.memory_reserved.return_value = GB
    monkeypatch.setattr("longstride.platform.gpus.host_memory", lambda: Memory(3 * GB, 16 * GB))
    assert new_kernels().memory() == (free_gb * GB, 8 * GB)


@pytest.mark.parametrize(("kind", "uses_side_stream"), [("cuda", True), ("xpu", False)])
def test_collectives_use_a_side_stream_only_where_graphs_can_record_it(kind, uses_side_stream, tmp_path, monkeypatch):
    """Gloo does the work. That also checks the arguments, since all of torch's back ends share one binding."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    async_options = set()

    def new_process_group(store, rank, size, options):
        assert options._timeout == PROCESS_GROUP_TIMEOUT
        gloo = dist.ProcessGroupGloo(store, rank, size)

        def all_gather(output, x, options):
            async_options.add(options.asyncOp)
            work = gloo._allgather_base(output, x, options)
            if options.asyncOp:
                return work
            work.wait()
            return None

        return SimpleNamespace(_allgather_base=all_gather)

    new_process_group.Options = dist.ProcessGroupGloo._Options
    zeros = torch.zeros
    monkeypatch.setattr(
        dist, f"ProcessGroup{GPU_PLATFORMS[kind].dist_backend.upper()}", new_process_group, raising=False
    )
    monkeypatch.setattr(dist, "is_xccl_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", lambda *shape, device: zeros(*shape))

    group, _ = create_distributed_groups(store, torch.device(kind, 0), 0, 1, 1)

    assert group.send_and_receive(torch.tensor([[1.0, 2.0]])).tolist() == [[1, 2]]
    assert async_options == {uses_side_stream}
