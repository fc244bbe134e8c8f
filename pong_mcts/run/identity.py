"""What a run is: everything that decides its weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pong_mcts.run.code import Code


@dataclass(frozen=True)
class Identity:
    """Two runs with one identity have the same weights, up to floating-point error.

    Attributes:
        settings: The method's name and settings, the task, and the hashes of `data` and `init`.
        code: The hashes of the user's code.
    """

    settings: dict[str, Any]
    code: Code = field(default_factory=Code)

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Identity":
        """The identity in the contents of a `run.json`."""
        return cls(record["settings"], Code(record["code"]))

    def differences(self, now: "Identity", ignoring: Collection[str] = ()) -> str:
        """What this identity has that `now` has not, to quote in a message. Empty if they agree.

        A setting that only one of them has was added or removed by an edit to the code, or by a
        release in which its default keeps the earlier behaviour.
        """
        # A run with settings but no task or `init` had none. Without settings, nothing is known.
        before, after = (
            dict.fromkeys(("task", "init") * ("method" in one.settings)) | one.settings
            for one in (self, now)
        )
        odd = [
            "other weights in `init`" if name == "init" else f"{name}={before[name]!r}"
            for name, value in after.items()
            if name in before and name not in ignoring and before[name] != value
        ]
        if changed := self.code.changed(now.code):
            odd.append(f"other code (the change is in {', '.join(changed[:5])})")
        return ", ".join(odd)
