"""The path that every request takes, from the library, the terminal or the server: input, engine, output."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from longstride.checkpoint.peft import PeftConfig
from longstride.checkpoint.sentence_transformers import read_task
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.protocol import ConstraintFactory, EngineClient, LoraAdapter
from longstride.errors import GenerationError
from longstride.frontend.chat.renderer import ChatRenderer
from longstride.frontend.chat.template import ChatTemplate
from longstride.frontend.constraints import ConstraintBuilder
from longstride.frontend.input_processor import InputProcessor
from longstride.frontend.lora.registry import AdapterRegistry
from longstride.frontend.output_processor import OutputProcessor
from longstride.frontend.output_state import OutputDelta, OutputState, take_deltas
from longstride.frontend.parsers.output_format import OutputFormat
from longstride.frontend.pooling.tasks import PoolingTasks, check_runner
from longstride.frontend.request_builder import RequestBuilder
from longstride.frontend.signals import deferred_signals
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.startup.adapter_files import open_adapter, open_model, with_room_for

# Has an engine outside this process load a model, and returns its client.
ConnectEngine = Callable[[ModelSource, EngineOptions], EngineClient]


class FrontEnd:
    """Holds one model's tokenizer and chat template, the client of its engine, and the processors on either side.

    Any thread may use `inputs`. One thread at a time uses `outputs` and `run`.
    """

    def __init__(
        self,
        model: str,
        options: EngineOptions,
        chat_template: str | Path | None = None,
        *,
        connect_engine: ConnectEngine | None = None,
    ) -> None:
        """Loads the model. Without `connect_engine`, the engine is built in this process."""
        self.source, options, default_adapter = open_model(model, options)
        self.source.require("config.json")  # a wrong name then costs one hub request, not one for each optional file
        self.takes_named_adapters = options.serves_adapters
        named_adapters = {name: open_adapter(path, options) for name, path in options.adapter_paths.items()}
        options = with_room_for(list(filter(None, [default_adapter, *named_adapters.values()])), options)
        self.options = options

        task = read_task(self.source)
        check_runner(options.runner, task)
        self.tokenizer = Tokenizer(self.source)
        self.template = ChatTemplate(self.source, self.tokenizer.named_tokens, chat_template)
        output_format = OutputFormat.choose(self.template.text or "", options)
        renderer = ChatRenderer(self.tokenizer, self.template, output_format, options)

        # An engine in this process shares the builder, and with it every grammar that is compiled here.
        get_constraint_builder = cache(partial(ConstraintBuilder, self.tokenizer))
        if connect_engine:
            self.client = connect_engine(self.source, options)
        else:
            self.client = _start_in_process(self.source, options, get_constraint_builder)
        self.info = self.client.info
        self.adapters = AdapterRegistry(self.info.lora)
        self.pooling = PoolingTasks(task, self.tokenizer, self.template, self.info)

        self.image_processor = None
        if self.info.vision and options.max_images > 0:
            from longstride.frontend.images.processor import ImageProcessor  # only such a model waits for Pillow

            self.image_processor = ImageProcessor(self.info.vision, self.source, self.tokenizer, options)

        self.constraint_builder = get_constraint_builder(self.info.vocab_size)
        self.request_builder = RequestBuilder(
            self.info,
            self.tokenizer.stop_tokens,
            options.random_seed,
            processed_logprobs=options.logprobs_mode == "processed_logprobs",
        )
        self.renderer = replace(renderer, image_processor=self.image_processor)
        self.inputs = InputProcessor(
            tokenizer=self.tokenizer,
            renderer=self.renderer,
            output_format=output_format,
            request_builder=self.request_builder,
            constraint_builder=self.constraint_builder,
            max_model_len=self.info.max_model_len,
            adapter=self._load_adapters(named_adapters, default_adapter),
        )
        self.outputs = OutputProcessor(self.client)

    def run(self, states: Sequence[OutputState], on_delta: Callable[[OutputDelta], object]) -> None:
        """Steps the engine until these outputs are finished. They have it to themselves, and it is left empty."""
        with deferred_signals() as deliver_signals:
            try:
                self.outputs.abort_all()  # an exception may have cut the last run's clean-up short
                for state in states:
                    self.outputs.submit(state, first_of_group=states[0])

                while self.outputs.has_open_requests:
                    self.step(on_delta)
                    deliver_signals()
            finally:
                self.outputs.abort_all()

    def _load_adapters(self, named: dict[str, PeftConfig], default: PeftConfig | None) -> LoraAdapter | None:
        """Returns the default adapter. Only a started engine can say which tensors it takes."""
        try:
            for name, config in named.items():
                self.adapters.load(name, config)
            return self.adapters.read(default) if default else None
        except BaseException:
            self.client.close()
            raise

    def step(self, on_delta: Callable[[OutputDelta], object]) -> None:
        """Takes one step of the engine. It raises the error of a request that the model could not compute."""
        changed_states = self.outputs.process(self.client.outputs())
        for delta in take_deltas(changed_states):
            if isinstance(delta.state.error, GenerationError):
                raise delta.state.error
            on_delta(delta)


def _start_in_process(
    source: ModelSource, options: EngineOptions, new_constraint_factory: Callable[[int], ConstraintFactory]
) -> EngineClient:
    # This imports torch, which the front end of an engine in another process never needs.
    from longstride.startup.build import start_in_process

    return start_in_process(source, options, new_constraint_factory)
