"""The model's own processor: which tokens stand for an image, and which tensors the vision encoder gets."""

import contextlib
import copy
import inspect
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from ftkit.config.adapter_defaults import find_adapter
from ftkit.config.schema import Config
from ftkit.data.rows import BadRow
from ftkit.errors import UserError, nearest
from ftkit.runtime.hub import model_folder

# The processor's class, for each `model_type` that takes images.
PROCESSORS = {
    "qwen3_5": "Qwen3VLProcessor",
    "qwen3_5_moe": "Qwen3VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
    "qwen3_vl_moe": "Qwen3VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "gemma3": "Gemma3Processor",
    "gemma4": "Gemma4Processor",
    "gemma4_unified": "Gemma4UnifiedProcessor",
    "llama4": "Llama4Processor",
    "idefics3": "Idefics3Processor",
    "llava": "LlavaProcessor",
    "mistral3": "PixtralProcessor",
}
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # the names of the input that marks image tokens
# The parts of a processor for video and sound, with the files in which older models keep their settings.
_UNUSED_PARTS = {
    "video_processor": ("video_preprocessor_config.json", "preprocessor_config.json"),
    "feature_extractor": ("preprocessor_config.json",),
}
_OF_ONE_TILE_SIZE = ("Llama4Processor", "LlavaProcessor", "Gemma3Processor")
# Settings of an image processor that must equal the encoder's, with their names in its config.
_QWEN = {"patch_size": "patch_size", "temporal_patch_size": "temporal_patch_size", "merge_size": "spatial_merge_size"}
_GEMMA4 = {"patch_size": "patch_size", "pooling_kernel_size": "pooling_kernel_size"}
_SHARED_SETTINGS = {
    "Qwen3VLProcessor": _QWEN,
    "Qwen2_5_VLProcessor": _QWEN,
    "Gemma4Processor": _GEMMA4,
    "Gemma4UnifiedProcessor": _GEMMA4,
}
SAVED_FILE = "processor_config.json"
_FILES = (SAVED_FILE, "preprocessor_config.json")


class Unsupported(UserError):
    """The model takes no images here, whichever they are."""


class Expansion(NamedTuple):
    """What the processor writes in the place of one image."""

    tokens: np.ndarray
    grid_width: int  # under M-RoPE, the tokens in each row of the image's grid; otherwise 0


class Processor:
    """The model's transformers processor, for images only.

    Nothing is loaded before the first image, so that a multimodal model trains on text without any of it.
    """

    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._model, self._subject = model_folder(config.model), f"model.path={config.model.path}"
        self._tokenizer, self._switches = tokenizer, config.dataset.processor_kwargs
        adapter = [find_adapter(config.lora.init_from)] if config.lora.init_from else []
        self._folder = next((folder for folder in adapter if _has_processor(folder)), self._model)
        self._expansions: dict[tuple[int, int], Expansion] = {}
        self._type_names: list[str] = []
        settings = _read_json(self._model / "config.json")
        self._kind, self.model_sees = settings.get("model_type"), "vision_config" in settings
        self._text_only = self.model_sees and config.model.text_only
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
        if not self._expansions:
            try:
                self.tokens(blank())
            except BadRow as fault:
                raise UserError(f"With {self._subject}, {fault}") from fault

    def tokens(self, image: PIL.Image.Image) -> np.ndarray:
        return self.expansion(image).tokens

    def expansion(self, image: PIL.Image.Image) -> Expansion:
        """Return the tokens that stand for the image. It raises `BadRow` if the processor refuses its size."""
        if image.size not in self._expansions:  # they depend on nothing else
            try:
                outputs = self._run([image], "np")
            except (ValueError, TypeError, ArithmeticError, LookupError) as error:
                advice = " Check dataset.processor_kwargs." if self._switches else ""
                cause = f"{str(error).rstrip('.')}.{advice}"
                raise BadRow(f"the processor refuses an image of {image.width} × {image.height}: {cause}") from error
            grid = outputs.get("image_grid_thw")
            width = 0 if grid is None else int(grid[0][2]) // self._loaded.image_processor.merge_size
            self._expansions[image.size] = Expansion(self._checked(outputs), width)
            self._type_names = [name for name in _TOKEN_TYPES if name in outputs]
        return self._expansions[image.size]

    def without_text_around(self, tokens: np.ndarray) -> slice:
        """Return the part of an image's tokens without the plain text at its ends, such as Gemma 3's blank lines."""
        marks = np.flatnonzero(np.isin(tokens, self._markers))
        return slice(int(marks[0]), int(marks[-1]) + 1)

    def joined(self, first: int, second: int) -> int | None:
        """Return the one token that the tokenizer makes of two tokens' texts, if it makes one."""
        ids = self._tokenizer.encode(self._tokenizer.decode([first, second]), add_special_tokens=False)
        return int(ids[0]) if len(ids) == 1 and ids[0] not in (first, second, *self._markers) else None

    @cached_property
    def _markers(self) -> list[int]:
        added = self._loaded.tokenizer.added_tokens_decoder
        return [self.placeholder, *(number for number, token in added.items() if token.special)]

    def token_types(self, ids: Any) -> dict[str, Any]:
        """Return the input that marks the image tokens among `ids`, under its name, if the model takes one."""
        self.check()
        return {name: (ids == self.placeholder).long() for name in self._type_names}

    def inputs(self, images: Sequence[PIL.Image.Image]) -> dict[str, Any]:
        """Return the tensors that the vision encoder takes."""
        of_the_text = ("input_ids", "attention_mask", *_TOKEN_TYPES)
        return {name: value for name, value in self._run(images, "pt").items() if name not in of_the_text}

    def files(self) -> dict[str, bytes]:
        """Return the processor's files for the adapter's folder. There are none where the model takes no images."""
        with contextlib.suppress(UserError):
            settings = json.loads(self._loaded.to_json_string())
            for part in _UNUSED_PARTS.keys() & settings.keys():  # transformers needs them to load the processor
                older = (_read_json(self._model / name) for name in _UNUSED_PARTS[part])
                settings[part] = _read_json(self._model / SAVED_FILE).get(part) or next(filter(None, older), {})
            return {SAVED_FILE: (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()}
        return {}

    def _run(self, images: Sequence[PIL.Image.Image], tensors: str) -> Any:
        text = self.token * len(images)
        return self._loaded(images=list(images), text=text, add_special_tokens=False, return_tensors=tensors)

    def _checked(self, outputs: Any) -> np.ndarray:
        """Return the ids that the processor wrote for one image, unless they or the pixels do not fit the model."""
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
        for ours, theirs in _SHARED_SETTINGS.get(type(self._loaded).__name__, {}).items():
            given, wanted = getattr(self._loaded.image_processor, ours), getattr(self._config.vision_config, theirs)
            if given != wanted:
                raise UserError(
                    f"The processor has {ours}={given}, and the encoder of {self._subject} takes {wanted}. "
                    f"Check dataset.processor_kwargs and the files in {self._folder}."
                )
        # This model lets an image's tokens see each other past its sliding window, which no backend here does.
        if self._kind == "gemma4_unified":
            most, window = self._loaded.image_processor.max_soft_tokens, self._config.text_config.sliding_window
            if most > window:
                raise UserError(
                    f"An image of {self._subject} may have at most {window:,} tokens, its sliding window, and the "
                    f"processor allows {most:,}. Lower dataset.processor_kwargs.max_soft_tokens."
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
        if self._text_only:
            return "model.text_only, or an adapter of its language model alone, leaves its vision encoder out"
        if not self.model_sees:
            return "it has no vision encoder. Choose a model that has, such as model=smolvlm_256m"
        if self._kind not in PROCESSORS:
            return f"it is a {self._kind} model. Images work with {', '.join(PROCESSORS)}"
        if self._tokenizer is None or not _has_processor(self._folder):
            return f"it lacks the files of its tokenizer or its processor ({' or '.join(_FILES)}). Add them"
        return None

    def _load(self) -> Any:
        """Build the transformers processor from the model's or the adapter's files, with the user's switches."""
        import transformers

        settings = _read_json(self._folder / SAVED_FILE)
        name = str(settings.get("processor_class"))
        whole = getattr(transformers, name if name in PROCESSORS.values() else PROCESSORS[str(self._kind)])
        pixels = self._image_processor()
        of_pixels = set(pixels.valid_kwargs.__annotations__) - {"return_tensors", "device", "data_format"}
        of_whole = set(inspect.signature(whole.__init__).parameters) - {"self", "kwargs", "chat_template"}
        unused = dict.fromkeys(of_whole & _UNUSED_PARTS.keys())
        of_whole -= {"image_processor", "tokenizer", *unused}
        for switch in self._switches.keys() - of_pixels - of_whole:
            advice = nearest(switch, of_pixels | of_whole)
            raise UserError(f"dataset.processor_kwargs.{switch} is no switch of this model's processor. {advice}")
        pixels = pixels.from_dict(pixels.to_dict() | {k: v for k, v in self._switches.items() if k not in of_whole})
        own = {name: value for name, value in (settings | self._switches).items() if name in of_whole}
        tokenizer = copy.deepcopy(self._tokenizer)  # the processor may add tokens
        whole = for_images_only(whole) if unused else whole
        loaded = whole(image_processor=pixels, tokenizer=tokenizer, **unused, **own)
        # Gemma 3's processor has defaults of its own for each call, which would override these settings.
        crops = {key: value for key, value in pixels.to_dict().items() if "pan_and_scan" in key and value is not None}
        loaded.images_kwargs = getattr(loaded, "images_kwargs", {}) | crops
        return loaded

    def _image_processor(self) -> Any:
        """Load the image processor on Pillow, so that the pixels do not depend on what else is installed."""
        if self._kind == "llama4":
            from ftkit.data.images.llama4 import Llama4ImageProcessorPil

            return Llama4ImageProcessorPil.from_pretrained(self._folder)
        if self._kind == "gemma4_unified":
            from ftkit.data.images.gemma4_unified import Gemma4UnifiedImageProcessorPil

            return Gemma4UnifiedImageProcessorPil.from_pretrained(self._folder)
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self._folder, backend="pil", trust_remote_code=False)


def for_images_only(processor_class: Any) -> Any:
    """Return a subclass that takes None for its video and audio parts. Video processors need torchvision."""

    def check_argument_for_proper_class(self: Any, name: str, part: Any) -> Any:
        return None if name in _UNUSED_PARTS else processor_class.check_argument_for_proper_class(self, name, part)

    methods = {"check_argument_for_proper_class": check_argument_for_proper_class}
    return type(processor_class.__name__, (processor_class,), methods)  # the name is saved with the settings


def blank() -> PIL.Image.Image:
    """Return the image that a rank encodes when it has none of its own."""
    return PIL.Image.new("RGB", (64, 64), "white")


def _has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _FILES)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
