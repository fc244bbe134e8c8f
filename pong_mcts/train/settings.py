"""The base of every run's settings. Their fields are also the options of its command."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_jsonable_python

from pong_mcts.errors import UsageError, check_count, summary
from pong_mcts.spec import MAX_SEED

MAX_UPDATES = 10**9
# Shorter names that the commands and `fit` also take.
ALIASES = {"lr": "learning_rate", "parallel_games": "num_envs"}

Core = Literal["none", "normal", "pytorch", "gru"]
Updates = Annotated[int, Field(ge=1, le=MAX_UPDATES, description="The number of updates.")]
BatchSteps = Annotated[int, Field(ge=1, description="The batch size, in steps of play.")]
Rate = Annotated[float, Field(gt=0, description="The peak learning rate.")]
Decay = Annotated[float, Field(ge=0, description="Weight decay.")]
Discount = Annotated[
    float, Field(ge=0, le=1, description="The discount (gamma). Returns stop at the next point.")
]
SparseEncoder = Annotated[
    bool,
    Field(
        description="Let our encoder skip the frames' background. It is faster on a CPU, and "
        "equal up to floating-point error."
    ),
]
NewtonSchulzSteps = Annotated[
    int, Field(description="Muon's orthogonalisation steps: 3, or the slower and more exact 5.")
]


class Settings(BaseModel):
    """Validated, frozen settings. A wrong one raises a `UsageError`.

    A field with `exclude=True` changes how a run is carried out, and not what it learns. It is
    never stored, so it may hold a password, and may differ when the run is resumed.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, populate_by_name=True
    )

    steps: Updates = 4_000
    seed: int = Field(0, ge=0, le=MAX_SEED, description="The same seed gives the same result.")
    batch: BatchSteps = 192
    learning_rate: Rate = 4e-3
    weight_decay: Decay = 0.1
    max_grad_norm: float = Field(
        2.0, ge=0, description="Clip the gradient's norm to this; 0 turns clipping off."
    )
    newton_schulz_steps: NewtonSchulzSteps = 3
    sparse_encoder: SparseEncoder = True

    def __init__(self, /, **given: Any) -> None:
        try:
            super().__init__(**given)
        except ValidationError as refusal:
            error = refusal.errors()[0]
            name, facts = error["loc"][0] if error["loc"] else "", error.get("ctx", {})
            known = ", ".join(type(self).model_fields)
            messages = {
                "value_error": str(facts.get("error")),
                "literal_error": f"Unknown {name} {error['input']!r}. Use {facts.get('expected')}.",
                "missing": f"The setting {name} has no default. Give it a value.",
                "extra_forbidden": f"Unknown setting {name!r}. Choose from: {known}.",
            }
            other = (
                f"{name} {error['msg'].replace('Input should', 'must')}, got {error['input']!r}."
            )
            raise UsageError(messages.get(error["type"], other)) from None
        for name, value in given.items():
            if isinstance(value, bool) and not isinstance(getattr(self, name, value), bool):
                raise UsageError(f"{name} must be a number, got {value}.")
        # A subclass that gives these other defaults has dropped their limits.
        check_count("steps", self.steps, 1, MAX_UPDATES)
        check_count("seed", self.seed, 0, MAX_SEED)
        if not self.learning_rate > 0:
            raise UsageError(f"learning_rate must be greater than 0, got {self.learning_rate}.")
        if self.newton_schulz_steps not in (3, 5):
            raise UsageError(f"newton_schulz_steps must be 3 or 5, got {self.newton_schulz_steps}.")

    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except ValidationError:
            raise UsageError(
                f"`self.{name}` cannot be set, because settings are frozen. Keep state in a name "
                f"that begins with an underscore, such as `self._{name}`."
            ) from None

    def __iter__(self) -> Any:
        """Each setting's name and value. Pydantic would add cached properties."""
        return ((name, getattr(self, name)) for name in type(self).model_fields)

    @classmethod
    def restored(cls, stored: Mapping[str, Any], /, **given: Any) -> Self:
        """The settings among `stored`, with `given` in their place. Only those count as set.

        A class attribute among `stored` comes before the class's own, and is recorded again.
        """
        changed = {
            name: stored[name]
            for name, field in cls.model_fields.items()
            # A default is taken as it is, and might not pass as a given value. Infinity would not.
            if name in stored
            and stored[name] != to_jsonable_python(field.default, serialize_unknown=True)
        }
        settings = cls(**changed | given)
        settings.model_fields_set.intersection_update(given)
        vars(settings).update({name: stored[name] for name in cls.__class_vars__ & stored.keys()})
        return settings

    def windows_in_batch(self, window: int) -> int:
        if self.batch % window:
            raise UsageError(f"batch must be a multiple of {window} steps, got {self.batch}.")
        return self.batch // window

    def refuse_changed(self, *names: str, because: str) -> None:
        """Refuse settings that would have no effect."""
        for name in names:
            if getattr(self, name) != self.defaults()[name]:
                raise UsageError(f"{name} would do nothing, because {because}. Leave it out.")

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {
            name: field.get_default(call_default_factory=True, validated_data={})
            for name, field in cls.model_fields.items()
        }

    def record(self) -> dict[str, Any]:
        """What a run's files keep, as it is read back: tuples as lists, paths as text."""
        record = {name: value for name, value in vars(self).items() if name in self.__class_vars__}
        for name, field in type(self).model_fields.items():
            if field.exclude:
                continue
            try:
                record[name] = to_jsonable_python(value := getattr(self, name))
            except ValueError as error:
                raise UsageError(
                    f"The setting {name} cannot be stored in run.json ({summary(error)}). "
                    "Use numbers, text, and lists and dicts of those."
                ) from None
            if isinstance(value, set | frozenset):  # Its order differs from process to process.
                record[name].sort(key=repr)
        return record


def shown(settings: Settings, names: Collection[str]) -> list[str]:
    """Those of `names` that tell methods apart in a table, each as `name=value`."""
    record = settings.record()
    return [
        f"{name}={record[name] if isinstance(value, set | frozenset) else value}"
        for name, value in settings
        if name in names and name in record.keys() - {"seed"}
    ]
