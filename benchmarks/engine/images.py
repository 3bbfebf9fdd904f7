"""Times the first token of a 1920 by 1080 screenshot on a GPU, and text with and without the vision tower.

    python -m benchmarks.engine.images [SHAPE] [--trial]

The model has a published shape and random weights; the default is Qwen3.5-27B-FP8. The tower's cost is the time to the
first token of a prompt with a new screenshot, less that of a text of the same length. The screenshot comes as the
front end leaves it: decoded, and resized to 1920 by 1088.
"""

import os
import statistics
import time
from contextlib import closing
from typing import NamedTuple

from msgspec import structs

from benchmarks.common.driver import Driver
from benchmarks.common.model_folder import QWEN_SHAPES, multimodal_config
from benchmarks.common.tables import format_ratio, print_header, print_row
from benchmarks.common.testbed import Testbed, new_gpu_parser
from benchmarks.shapes import SHAPES
from longstride.bench.step import time_decode, time_prefill
from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.engine.protocol import ImageInput
from longstride.frontend.request_builder import RequestBuilder

NUM_TEXT_TOKENS = 16  # on each side of the image
NUM_DECODE_STEPS = 16
TRIAL_TOWER = {"depth": 1, "hidden_size": 144, "num_heads": 2, "intermediate_size": 64}


class Sizes(NamedTuple):
    width: int
    height: int
    text_length: int
    num_rounds: int


FULL_SIZES = Sizes(width=1920, height=1088, text_length=2048, num_rounds=21)
TRIAL_SIZES = Sizes(width=128, height=64, text_length=32, num_rounds=1)


def start_engine(testbed: Testbed, shape: str, *, has_tower: bool) -> Engine:
    config = multimodal_config(testbed.config(shape))
    if testbed.is_trial:
        config["vision_config"] |= TRIAL_TOWER
        config["text_config"]["head_dim"] = SHAPES[shape]["head_dim"]  # M-RoPE's sections need it
    return testbed.new_engine(
        config, language_model_only=not has_tower, context_length=8192, max_total_tokens=8192, max_running_requests=1
    )


def time_screenshot(engine: Engine, sizes: Sizes) -> tuple[float, int]:
    """Returns the seconds to the first token of a prompt with a new image, and that prompt's length."""
    vision = engine.info.vision
    assert vision, "the engine has left out its tower"
    image = ImageInput(
        digest=os.urandom(32),
        start=NUM_TEXT_TOKENS,
        num_tokens=sizes.width * sizes.height // vision.token_size**2,
        height=sizes.height,
        width=sizes.width,
        pixels=os.urandom(3 * sizes.width * sizes.height),
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
    )
    driver = Driver(engine)
    text = driver.random_prompt(NUM_TEXT_TOKENS)
    prompt = [*text, *[vision.image_token_id] * image.num_tokens, *text]
    request = RequestBuilder(engine.info).build(prompt, SamplingParams(max_tokens=1))
    driver.add_request(structs.replace(request, images=(image,)))

    start = time.perf_counter()
    driver.step_until_done()
    return time.perf_counter() - start, len(prompt)


def report_screenshot(engine: Engine, sizes: Sizes) -> None:
    time_screenshot(engine, sizes)  # torch's allocator gets its blocks
    image_seconds = []
    text_seconds = []
    for _ in range(sizes.num_rounds):
        seconds, num_tokens = time_screenshot(engine, sizes)
        image_seconds.append(seconds)
        text_seconds.append(time_prefill(engine, num_tokens))

    print_header("Prompt tokens", "With a screenshot, ms", "As text, ms", "Ratio")
    medians = [f"{statistics.median(seconds) * 1e3:.1f}" for seconds in (image_seconds, text_seconds)]
    print_row(num_tokens, *medians, format_ratio(image_seconds, text_seconds))


def report_text(with_tower: Engine, without: Engine, sizes: Sizes) -> None:
    """The two engines take turns, so that a drift in the GPU's speed meets both."""
    works = {
        "Decode step": lambda engine: time_decode(engine, 1, NUM_TEXT_TOKENS, NUM_DECODE_STEPS),
        f"Prefill of {sizes.text_length:,} tokens": lambda engine: time_prefill(engine, sizes.text_length),
    }
    print_header("Text", "With the tower, ms", "Without, ms", "Ratio")
    for label, time_work in works.items():
        with_seconds = []
        without_seconds = []
        for _ in range(sizes.num_rounds):
            with_seconds.append(time_work(with_tower))
            without_seconds.append(time_work(without))
        medians = [f"{statistics.median(seconds) * 1e3:.3f}" for seconds in (with_seconds, without_seconds)]
        print_row(label, *medians, format_ratio(with_seconds, without_seconds))


def main() -> None:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("shape", nargs="?", default="Qwen3.5-27B-FP8", choices=QWEN_SHAPES)
    args = parser.parse_args()
    testbed = Testbed(is_trial=args.trial)
    sizes = TRIAL_SIZES if args.trial else FULL_SIZES

    testbed.announce(args.shape)
    with closing(start_engine(testbed, args.shape, has_tower=True)) as with_tower:
        report_screenshot(with_tower, sizes)
        with closing(start_engine(testbed, args.shape, has_tower=False)) as without:
            report_text(with_tower, without, sizes)


if __name__ == "__main__":
    main()
