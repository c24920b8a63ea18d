"""Find where the time of one read goes, by watching its calls. It changes nothing of the user's."""

import sys
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any

from .._image.fuse import would_gain
from .._image.steps import Role, name_of, role_of
from .._torch_private.dynamo import COMPILER

DECODING, FUSED, REST = "reading and decoding", "fused steps", "the rest"
_MOST_CALLS = 20_000  # a longer read is not watched to its end
_COMPOSERS = frozenset({"Compose.__call__", "Compose.forward", "apply_steps"})
_DECODERS = {  # by package
    "PIL": {"open", "ImageFile.load"},
    "torchvision": {"pil_loader", "read_image", "decode_image", "decode_jpeg", "decode_png"},
    "torchaudio": {"load"},
    "soundfile": {"read"},
    "aprefetch": {"open_image", "Jpeg.region", "Jpeg.whole"},
}


class Breakdown:
    """Seconds by part, and `facts` for advice, each of which adds up over reads."""

    def __init__(self) -> None:
        self.parts: dict[str, float] = defaultdict(float)
        self.facts: dict[str, float] = defaultdict(float)
        self.is_whole = False
        self._open = [REST]
        self._since, self._calls = 0.0, 0
        self._fusable: set[str] = set()

    def watch(self, read: Callable[..., Any], *arguments: Any) -> Any:
        if sys.gettrace() is not None:  # a debugger's, or a coverage tool's
            return read(*arguments)
        self._since, self.is_whole = perf_counter(), True
        try:
            sys.settrace(self._on_call)
            return read(*arguments)
        finally:
            if sys.gettrace() == self._on_call:
                sys.settrace(None)
            self._charge()
            is_pillows = self.facts.pop("steps call Pillow", 0)
            self.facts["fusable"] = is_pillows * sum(self.parts[name] for name in self._fusable)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_qualname
        self._calls += 1
        if self._calls > _MOST_CALLS or (module.startswith(COMPILER) and _compiles(frame)):
            sys.settrace(None)
            self.is_whole = False
            return None
        if (part := self._part_for(frame, module.partition(".")[0], name)) is None:
            return None
        self._charge()
        self._open.append(part)
        frame.f_trace_lines = False
        return self._on_return

    def _on_return(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return":
            self._charge()
            self._open.pop()
            frame.f_trace = None  # a generator's frame is entered again
            return None
        return self._on_return

    def _charge(self) -> None:
        since, self._since = self._since, perf_counter()
        self.parts[self._open[-1]] += self._since - since

    def _part_for(self, frame: FrameType, package: str, name: str) -> str | None:
        if name in _DECODERS.get(package, ()):
            self._note_decoding(frame, name)
            return DECODING
        if package == "aprefetch":
            self.facts["memoized"] = self.facts["memoized"] or name == "Memo.call"
            return FUSED if name == "run_fused" else None
        if package == "PIL":
            if self._open[-1] in self._fusable and not name.endswith("mode"):
                self._note_pillows_work(frame, name)
            return None
        caller = frame.f_back
        if caller is None or caller.f_code.co_qualname not in _COMPOSERS:
            return None
        step = frame.f_locals.get("self")
        part = frame.f_code.co_name if step is None else name_of(step)
        if role_of(step) not in (None, Role.COMPOSE) and would_gain(caller.f_locals.get("self")):
            self._fusable.add(part)
        return None if part == "Compose" else part

    def _note_pillows_work(self, frame: FrameType, name: str) -> None:
        """Only RGB images are fused, and only two of the filters."""
        if getattr(frame.f_locals.get("self"), "mode", None) == "RGB":
            self.facts["steps call Pillow"] = 1
        if name == "Image.resize" and frame.f_locals.get("resample") not in (None, 2, 3):
            self._fusable.discard(self._open[-1])

    def _note_decoding(self, frame: FrameType, name: str) -> None:
        image: Any = frame.f_locals.get("self")
        if name == "open_image":
            self.facts["open_image"] = 1
        elif name == "Jpeg.region" or (name == "ImageFile.load" and getattr(image, "tile", None)):
            self.facts["decoded bytes"] += 4 * image.size[0] * image.size[1]
            if getattr(image, "format", None) == "JPEG" and image.mode != "CMYK":
                self.facts["Pillow's JPEGs"] += "progressive" not in image.info


def _compiles(frame: FrameType) -> bool:
    """A compiled function would have our hook compiled too. `torch.compiler.disable` does not."""
    caller = str(frame.f_back and frame.f_back.f_globals.get("__name__"))
    return not (frame.f_code.co_qualname.startswith("Disable") or caller.startswith(COMPILER))
