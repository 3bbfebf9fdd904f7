"""A GGUF model takes its vision tower from an mmproj file."""

import logging
import shutil
from contextlib import closing

import pytest
from gguf import GGMLQuantizationType as GgmlType

from longstride.checkpoint.formats.gguf.mmproj_files import select_mmproj
from longstride.checkpoint.source import ModelSource
from longstride.checkpoint.sources.local import LocalFolder
from longstride.config.images import ImageOptions
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.frontend.images.dynamic_resolution import QwenImages
from longstride.frontend.images.settings import read_settings
from tests.checkpoint.formats.gguf.converter import write_pair
from tests.checkpoint.formats.gguf.vision_converter import convert_text_model, convert_tower
from tests.engines import generate, logprob_errors, new_engine
from tests.images import MEAN, TILE_TOKENS, ImagePrompt, Picture, transformers_inputs, write_vision_model

GREEDY = SamplingParams(max_tokens=3, temperature=0, logprobs=3, ignore_eos=True)
MODEL = "Tiny-F32.gguf"
MMPROJ = "mmproj-F32.gguf"


def write_model(folder, family):
    """Returns the model in transformers. Its GGUF file is in the folder "gguf"."""
    model = write_vision_model(folder, family)
    (folder / "gguf").mkdir()
    convert_text_model(folder, folder / "gguf" / MODEL, family)
    return model


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    model = write_model(folder, "qwen3_5")
    convert_tower(folder, folder / "gguf" / MMPROJ, "qwen3_5")
    return folder, model


def max_error(engine, model, picture=Picture(3, 5)):  # noqa: B008
    [(request, updates)] = generate(engine, [(ImagePrompt(3, picture, 4), GREEDY)])
    return logprob_errors(model, request, updates, **transformers_inputs(model, request)).max()


def test_the_file_beside_a_model_gives_its_tower_and_its_pixels_statistics(qwen):
    folder, model = qwen
    engine = new_engine(folder / "gguf" / MODEL)
    assert max_error(engine, model) < 2e-4

    source = ModelSource(folder / "gguf" / MODEL)
    settings = read_settings(source, engine.info.vision, ImageOptions(), QwenImages.defaults)
    assert settings.image_mean == pytest.approx(MEAN)
    assert settings.size == QwenImages.defaults.size
    assert new_engine(folder / "gguf" / MODEL, language_model_only=True).info.vision is None


def test_flash_next_has_the_same_tower(tmp_path):
    model = write_model(tmp_path, "qwen4_exp")
    convert_tower(tmp_path, tmp_path / "gguf" / MMPROJ, "qwen4_exp")
    assert max_error(new_engine(tmp_path / "gguf" / MODEL), model) < 2e-4


@pytest.mark.parametrize("swap_mlp", [False, True])
def test_smolvlms_tower_matches_under_old_and_new_names(tmp_path, swap_mlp):
    model = write_model(tmp_path, "idefics3")
    file = convert_tower(tmp_path, tmp_path / "tower.gguf", "idefics3", swap_mlp=swap_mlp)
    engine = new_engine(tmp_path / "gguf" / MODEL, mmproj=str(file))
    assert max_error(engine, model, Picture(TILE_TOKENS, TILE_TOKENS)) < 2e-4


def test_a_quantized_file_is_expanded(qwen, tmp_path):
    folder, model = qwen
    file = convert_tower(folder, tmp_path / "q8.gguf", "qwen3_5", GgmlType.Q8_0)
    assert 2e-4 < max_error(new_engine(folder / "gguf" / MODEL, mmproj=str(file)), model) < 0.05


def test_the_disk_cache_serves_an_images_pages_only_with_the_same_tower(qwen, tmp_path):
    folder, _ = qwen
    file = tmp_path / "tower.gguf"
    options = {"mmproj": str(file), "prefix_cache_dir": tmp_path / "cache", "max_total_tokens": 512}

    def cached_tokens(weight_type):
        convert_tower(folder, file, "qwen3_5", weight_type)
        with closing(new_engine(folder / "gguf" / MODEL, **options)) as engine:
            [(request, _)] = generate(engine, [(ImagePrompt(3, Picture(3, 5), 120), GREEDY)])
        return request.cached_tokens

    assert [cached_tokens(each) for each in (GgmlType.F32, GgmlType.F32, GgmlType.Q8_0)] == [0, 128, 0]


def test_a_hub_models_file_is_downloaded_and_then_needs_no_network(qwen, hub):
    folder, _ = qwen
    hub.publish("owner/Tiny-GGUF", folder / "gguf")
    assert new_engine("owner/Tiny-GGUF:F32").info.vision

    hub.requested_paths.clear()
    assert new_engine("owner/Tiny-GGUF:F32").info.vision
    assert new_engine("owner/Tiny-GGUF:F32", mmproj=MMPROJ).info.vision
    assert not hub.requested_paths


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["mmproj-F32", "mmproj-Q8_0", "mmproj-model-f16", "Q8_0/Qwen3.5-9B-Q8_0-00001-of-00002"], "mmproj-model-f16"),
        (["mmproj-F16", "mmproj-Qwen_Qwen3.5-4B-f16", "Qwen3.5-9B.mmproj-Q8_0", "other"], "Qwen3.5-9B.mmproj-Q8_0"),
        (["mmproj-F16", "Qwen3.6-9B-Q4_K_M"], None),
        (["mmproj-Qwen3.6-9B-F16", "other/mmproj-F16"], None),
    ],
)
def test_a_file_is_chosen_only_if_the_names_show_that_it_is_the_models(tmp_path, files, expected):
    model = "Qwen3.5-9B-UD-Q4_K_XL"
    for name in (model, *files):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.gguf").touch()
    assert select_mmproj(LocalFolder(str(tmp_path)), f"{model}.gguf") == (expected and f"{expected}.gguf")


def test_a_wrong_file_beside_the_model_is_left_out_and_a_wrong_flag_is_an_error(qwen, tmp_path, caplog):
    folder, _ = qwen
    model_file = shutil.copy(folder / "gguf" / MODEL, tmp_path)
    wrong = convert_tower(folder, tmp_path / MMPROJ, "qwen3_5", projection_dim=96)
    with caplog.at_level(logging.WARNING, "longstride"):
        assert new_engine(model_file).info.vision is None
    assert "belongs to another model" in caplog.text

    (tmp_path / "text").mkdir()
    _, text_only_file = write_pair(tmp_path / "text", "llama")
    cases = [
        (model_file, wrong, "belongs to another model"),
        (model_file, model_file, "is no mmproj file"),
        (model_file, "absent.gguf", "there is no file absent.gguf"),
        (folder, wrong, "--mmproj is for a GGUF model"),
        (text_only_file, wrong, "--mmproj needs Qwen3.5"),
    ]
    for model, mmproj, cause in cases:
        with pytest.raises(LongstrideError, match=cause):
            new_engine(model, mmproj=str(mmproj))
