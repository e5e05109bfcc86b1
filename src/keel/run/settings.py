"""The base of every settings class: frozen, strict about keys, and aware of where its paths start."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticCustomError

from keel.errors import suggest

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]

# With this serialisation context, files appear by content and not by path, so that a moved run compares equal.
BY_CONTENT = {"by_content": True}


def mistake(message: str, *keys: str | int) -> PydanticCustomError:
    """A validation error that points at `keys`, below the value being validated."""
    return PydanticCustomError("mistake", "{message}", {"keys": keys, "message": message})


@dataclass(frozen=True)
class Origin:
    """Where a recipe's relative paths start: at its folder, or at the working directory if typed in a command."""

    folder: Path
    overrides: tuple[str, ...] = ()

    def locate(self, text: str) -> Path:
        path = Path(text).expanduser()
        if path.exists() and any(text in override for override in self.overrides):
            return path.resolve()
        return (self.folder / path).resolve()


def locate(text: str, info: ValidationInfo) -> Path:
    """The absolute form of a path in the recipe being validated."""
    origin: Origin = info.context or Origin(Path.cwd())
    return origin.locate(text)


class Settings(BaseModel):
    """A block of a recipe."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)

    # Keys that users of other libraries type, each with what to do here.
    advice: ClassVar[dict[str, str]] = {}

    @classmethod
    def expand(cls, value: Any, info: ValidationInfo) -> Any:
        """Turn a shorthand into the full mapping."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any, info: ValidationInfo) -> Any:
        value = cls.expand({} if value is None else value, info)
        if not isinstance(value, dict):
            raise mistake(f"expected settings in the form {{key: value}}, but got {value!r}.")
        for key in value:
            if key not in cls.model_fields and cls.model_config["extra"] == "forbid":
                raise mistake(f"unknown key. {cls.advice.get(key) or suggest(str(key), cls.model_fields)}", key)
            if isinstance(value[key], bool) and key in cls.model_fields:
                kind = cls.model_fields[key].annotation
                if bool not in (kind, *get_args(kind)):
                    raise mistake(f"this is not a switch. Give a value in place of {str(value[key]).lower()}.", key)
        return value


class Stage(Settings):
    """An entry of `stages`, written `kind: {settings}`."""

    kind: ClassVar[str]
    name: Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]
    steps: Count

    @classmethod
    def expand(cls, value: Any, info: ValidationInfo) -> Any:
        settings = value[cls.kind] or {}
        return {"name": cls.kind, **settings} if isinstance(settings, dict) else settings

    @model_serializer(mode="wrap")
    def _under_kind(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> dict[str, Any]:
        return {self.kind: dump(self)}


def stage_list(entries: Any, kinds: tuple[str, ...]) -> list[dict[str, Any]]:
    """`stages` with each entry as `{kind: settings}`, and with the repeats of a kind named `kind-2` and so on."""
    if not isinstance(entries, list) or not entries:
        raise mistake("expected a list of stages, such as `- rl: {steps: 40}`.")
    stages, names = [], list[str]()
    for index, entry in enumerate(entries):
        entry = {entry: {}} if isinstance(entry, str) else entry
        if not isinstance(entry, dict) or len(entry) != 1:
            raise mistake("a stage is one kind with its settings indented under it: `- rl: {steps: 40}`.", index)
        [(kind, settings)] = entry.items()
        if kind not in kinds:
            raise mistake(f"unknown stage '{kind}'. {suggest(str(kind), kinds)}", index)
        names.append(stage_name(entries, index))
        if names[-1] in names[:-1]:
            raise mistake(f"two stages are named '{names[-1]}'. Give each its own `name`.", index)
        stages.append(
            {kind: {"name": names[-1], **(settings or {})} if isinstance(settings, dict | None) else settings}
        )
    return stages


def stage_name(entries: list[Any], index: int) -> str:
    """The name of an entry of `stages`, before validation."""
    kinds = [str(next(iter(entry), "") if isinstance(entry, dict) else entry) for entry in entries[: index + 1]]
    settings = entries[index].get(kinds[-1]) if isinstance(entries[index], dict) else None
    if isinstance(settings, dict) and "name" in settings:
        return str(settings["name"])
    repeat = kinds.count(kinds[-1])
    return kinds[-1] if repeat == 1 else f"{kinds[-1]}-{repeat}"


class Checkpointing(Settings):
    """When the state of a run is saved, besides at the end of each stage."""

    seconds: NonNegative = 300
    """The time between checkpoints. 0 saves after every step."""
    keep: Count = 2
    """How many are kept, so that a damaged one can give way to the one before."""
