"""The model's own processor: which tokens stand for an image, and which tensors the vision encoder gets."""

import contextlib
import copy
import inspect
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from ftkit.config.adapter_defaults import find_adapter
from ftkit.config.schema import Config
from ftkit.data.rows import BadRow
from ftkit.errors import UserError, nearest
from ftkit.runtime.hub import model_folder

# The wrappers that put an image's features in the place of some tokens' embeddings, and change nothing else.
PROCESSORS = {
    "llama4": "Llama4Processor",
    "idefics3": "Idefics3Processor",
    "llava": "LlavaProcessor",
    "mistral3": "PixtralProcessor",
}
_OBSTACLES = {
    "gemma3": "its image tokens attend to each other in both directions, and ftkit's attention is causal",
    "paligemma": "its image tokens attend to each other in both directions, and ftkit's attention is causal",
}
_OF_ONE_TILE_SIZE = ("Llama4Processor", "LlavaProcessor")
SAVED_FILE = "processor_config.json"
_FILES = (SAVED_FILE, "preprocessor_config.json")


class Unsupported(UserError):
    """The model takes no images here, whichever they are."""


class Processor:
    """Nothing is loaded before the first image, so that a multimodal model trains on text without any of it."""

    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._model, self._subject = model_folder(config.model), f"model.path={config.model.path}"
        self._tokenizer, self._switches = tokenizer, config.dataset.processor_kwargs
        adapter = [find_adapter(config.lora.init_from)] if config.lora.init_from else []
        self._folder = next((folder for folder in adapter if _has_processor(folder)), self._model)
        self._blocks: dict[tuple[int, int], np.ndarray] = {}
        settings = _read_json(self._model / "config.json")
        self._kind, self.model_sees = settings.get("model_type"), "vision_config" in settings
        if self._switches and (obstacle := self._obstacle()):
            raise UserError(f"dataset.processor_kwargs is set, and {self._subject} takes no images: {obstacle}.")
        if self._switches:
            self.check()

    @property
    def state(self) -> list[Any]:
        """All that decides an image's tokens, for the cache's key."""
        files = [self._model / "config.json", *(self._folder / name for name in _FILES)]
        return [self._switches, *map(_read_json, files)] if self.model_sees else []

    @cached_property
    def salt(self) -> bytes:
        """For an example's digest: the same image is other data under other switches."""
        return json.dumps(self._switches, sort_keys=True).encode()

    @property
    def token(self) -> str:
        """What a chat template writes for an image."""
        return str(self._loaded.image_token)

    @property
    def token_id(self) -> int:
        return int(self._loaded.image_token_id)

    @property
    def own_template(self) -> str | None:
        """Some models keep their chat template with the processor alone."""
        return _read_json(self._model / "chat_template.json").get("chat_template")

    @cached_property
    def placeholder(self) -> int:
        """The id of the tokens whose embeddings are replaced."""
        return int(self._config.image_token_id)

    def check(self) -> None:
        """Raises what stands in the way of images."""
        if not self._blocks:
            try:
                self.tokens(blank())
            except BadRow as fault:
                raise UserError(f"With {self._subject}, {fault}") from fault

    def tokens(self, image: PIL.Image.Image) -> np.ndarray:
        if image.size not in self._blocks:  # they depend on nothing else
            try:
                outputs = self._run([image], "np")
            except (ValueError, TypeError, ArithmeticError, LookupError) as error:
                advice = " Check dataset.processor_kwargs." if self._switches else ""
                cause = f"{str(error).rstrip('.')}.{advice}"
                raise BadRow(f"the processor refuses an image of {image.width} × {image.height}: {cause}") from error
            self._blocks[image.size] = self._checked(outputs)
        return self._blocks[image.size]

    def inputs(self, images: Sequence[PIL.Image.Image]) -> dict[str, Any]:
        """The tensors that the model takes beside `input_ids`."""
        of_the_text = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
        return {name: value for name, value in self._run(images, "pt").items() if name not in of_the_text}

    def files(self) -> dict[str, bytes]:
        """For the adapter's folder. There are none where the model takes no images here."""
        with contextlib.suppress(UserError):
            return {SAVED_FILE: self._loaded.to_json_string().encode()}
        return {}

    def _run(self, images: Sequence[PIL.Image.Image], tensors: str) -> Any:
        text = self.token * len(images)
        return self._loaded(images=list(images), text=text, add_special_tokens=False, return_tensors=tensors)

    def _checked(self, outputs: Any) -> np.ndarray:
        ids = np.asarray(outputs["input_ids"][0], np.int32)
        if self.placeholder not in ids:
            raise UserError(
                f"The processor of {self._subject} does not write the image token {self.placeholder} of its "
                "config.json. Use the model's own tokenizer and processor files."
            )
        if type(self._loaded).__name__ in _OF_ONE_TILE_SIZE:
            tile, side = tuple(outputs["pixel_values"].shape[-2:]), self._config.vision_config.image_size
            if tile != (side, side):
                raise UserError(
                    f"The processor makes tiles of {tile[1]} × {tile[0]}, and the encoder of {self._subject} takes "
                    f"{side} × {side}. Check dataset.processor_kwargs and the files in {self._folder}."
                )
        if self._kind == "idefics3":
            tiles, _, height, width = outputs["pixel_values"].shape[-4:]
            side = self._config.vision_config.patch_size * self._config.scale_factor
            given, wanted = int((ids == self.placeholder).sum()) // tiles, (height // side) * (width // side)
            if given != wanted:
                raise UserError(
                    f"The processor writes {given} tokens for a tile of {width} × {height}, and the encoder of "
                    f"{self._subject} makes {wanted}. Set dataset.processor_kwargs.image_seq_len={wanted}."
                )
        return ids

    @cached_property
    def _config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self._model, trust_remote_code=False)

    @cached_property
    def _loaded(self) -> Any:
        if obstacle := self._obstacle():
            raise Unsupported(f"{self._subject} cannot train on images: {obstacle}.")
        try:
            return self._load()
        except UserError:
            raise
        except Exception as error:  # transformers validates settings with error classes of several libraries
            if isinstance(error, ImportError) and "torchvision" in str(error).lower():
                raise UserError(f"The processor of {self._subject} needs torchvision. Install it.") from error
            switches = " with dataset.processor_kwargs" if self._switches else ""
            raise UserError(f"Cannot load the processor in {self._folder}{switches}: {error}") from error

    def _obstacle(self) -> str | None:
        if not self.model_sees:
            return "it has no vision encoder. Choose a model that has, such as model=smolvlm_256m"
        if self._kind not in PROCESSORS:
            why = _OBSTACLES.get(str(self._kind), f"it is a {self._kind} model")
            return f"{why}. Images work with {', '.join(PROCESSORS)}"
        if self._tokenizer is None or not _has_processor(self._folder):
            return f"it lacks the files of its tokenizer or its processor ({' or '.join(_FILES)}). Add them"
        return None

    def _load(self) -> Any:
        import transformers

        settings = _read_json(self._folder / SAVED_FILE)
        name = str(settings.get("processor_class"))
        whole = getattr(transformers, name if name in PROCESSORS.values() else PROCESSORS[str(self._kind)])
        pixels = self._image_processor()
        of_pixels = set(pixels.valid_kwargs.__annotations__) - {"return_tensors", "device", "data_format"}
        of_whole = set(inspect.signature(whole.__init__).parameters) - {"self", "kwargs", "chat_template"}
        of_whole -= {"image_processor", "tokenizer"}
        for switch in self._switches.keys() - of_pixels - of_whole:
            advice = nearest(switch, of_pixels | of_whole)
            raise UserError(f"dataset.processor_kwargs.{switch} is no switch of this model's processor. {advice}")
        pixels = pixels.from_dict(pixels.to_dict() | {k: v for k, v in self._switches.items() if k not in of_whole})
        own = {name: value for name, value in (settings | self._switches).items() if name in of_whole}
        return whole(image_processor=pixels, tokenizer=copy.deepcopy(self._tokenizer), **own)  # it may add tokens

    def _image_processor(self) -> Any:
        """Always on Pillow, so that the pixels do not depend on what else is installed."""
        if self._kind == "llama4":
            from ftkit.data.images.llama4 import Llama4ImageProcessorPil

            return Llama4ImageProcessorPil.from_pretrained(self._folder)
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self._folder, backend="pil", trust_remote_code=False)


def blank() -> PIL.Image.Image:
    return PIL.Image.new("RGB", (64, 64), "white")


def _has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _FILES)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
