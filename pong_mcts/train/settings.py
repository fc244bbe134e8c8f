"""The base of every run's settings. Their fields are also the options of its command."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pong_mcts.errors import UsageError
from pong_mcts.spec import MAX_SEED

MAX_UPDATES = 10**9

Core = Literal["none", "normal", "pytorch", "gru"]
Updates = Annotated[int, Field(ge=1, le=MAX_UPDATES, description="Updates.")]
BatchSteps = Annotated[int, Field(ge=1, description="Steps of play in an update.")]
Rate = Annotated[float, Field(gt=0, description="The highest learning rate.")]
Decay = Annotated[float, Field(ge=0, description="Weight decay.")]


class Settings(BaseModel):
    """Checked, frozen settings. A wrong one is a `UsageError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    steps: Updates = 4_000
    seed: int = Field(0, ge=0, le=MAX_SEED, description="The same seed gives the same result.")
    batch: BatchSteps = 192
    learning_rate: Rate = 4e-3
    weight_decay: Decay = 0.1

    def __init__(self, **given: Any) -> None:
        try:
            super().__init__(**given)
        except ValidationError as refusal:
            error = refusal.errors()[0]
            name, facts = error["loc"][0] if error["loc"] else "", error.get("ctx", {})
            known = ", ".join(type(self).model_fields)
            messages = {
                "value_error": str(facts.get("error")),
                "literal_error": f"Unknown {name} {error['input']!r}. Use {facts.get('expected')}.",
                "extra_forbidden": f"Unknown setting {name!r}. Choose from: {known}.",
            }
            plain = (
                f"{name} {error['msg'].replace('Input should', 'must')}, got {error['input']!r}."
            )
            raise UsageError(messages.get(error["type"], plain)) from None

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
        return {name: field.default for name, field in cls.model_fields.items()}

    def record(self) -> dict[str, Any]:
        """What `run.json` keeps, and a resumed run must agree with."""
        return dict(self)
