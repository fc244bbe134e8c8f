"""`pong-mcts train ...`: a command for each line of the table of methods, or a `FILE.py:Class`.

Its options are the fields of its settings, so the command is made only when it is called. For our
own methods, torch is imported only once the arguments have been checked.
"""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from inspect import Parameter, Signature
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from typer import Context, Exit, Option, Typer
from typer.core import TyperGroup
from typer.main import get_command

from pong_mcts.cli import options as o
from pong_mcts.cli.options import find_method_class, names_code
from pong_mcts.cli.output import run_text, show
from pong_mcts.errors import UsageError, check_choice, check_count
from pong_mcts.runtime.files import check_free
from pong_mcts.runtime.processes import is_later_rank
from pong_mcts.train.methods import METHODS, declared_settings

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from pong_mcts.train.settings import Settings

_SIMPLE = int, float, str, Path
_PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


class _Methods(TyperGroup):
    """Takes `FILE.py:Class` as the name of a command."""

    def get_command(self, context: Any, name: str) -> Any:
        if not names_code(name):
            return super().get_command(context, name)
        single = Typer(add_completion=False)
        _add_command(single, name)
        return get_command(single)


app = Typer(
    cls=_Methods,
    help="Train a baseline, the expert, or your own method. Name yours as FILE.py:Class.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_SUMMARIES = {name: summary for name, (_, summary) in METHODS.items()}
_SUMMARIES["expert"] = "A searching agent, trained with or without a teacher."
# The other method that a command can train, and how its help says when.
_VARIANTS = {"impala": ("online impala", "online"), "expert": ("self-taught", "with no teacher")}

# Each parameter's annotation and default.
Parameters = dict[str, tuple[Any, Any]]


def _optional(kind: Any, *flags: str, **details: Any) -> tuple[Any, None]:
    """An option that is `None` if it is left out."""
    return Annotated[kind | None, Option(*flags, **details)], None


_RUN_OPTIONS: Parameters = {
    "out": (Annotated[Path, Option(help="A new or empty folder for the run.")], Parameter.empty),
    "device": (Annotated[str, Option(help="A torch device, such as cpu or cuda.")], "cpu"),
    "resume": (Annotated[bool, Option("--resume", help="Resume the run in --out.")], False),
    "as_json": (o.Json, False),
}
_COUNTS = {
    "eval_every": "Evaluate every N of --steps, on games that the benchmark never uses.",
    "eval_episodes": "The number of games in each evaluation; 10 by default.",
    "eval_max_steps": "Truncate each evaluation game after this many steps.",
    "checkpoint_every": "Keep a checkpoint every N of --steps.",
}
_LOOP_OPTIONS: Parameters = {
    "init": _optional(str, help="An earlier run to start from."),
    **{name: _optional(int, help=text) for name, text in _COUNTS.items()},
    "tuned": _optional(
        bool, "--tuned", help="Use the settings that `tune` chose for this method and task."
    ),
}


def _settings(method: str) -> "type[Settings]":
    if not names_code(method):
        check_choice("method", method, _SUMMARIES)
        return declared_settings(method)
    from pong_mcts.run.fit import refuse_names

    with redirect_stdout(sys.stderr):  # A user's code may print.
        refuse_names(kind := find_method_class(method))
    return kind


def _kinds(annotation: Any) -> set[Any]:
    """The types of the values that a field takes."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return {type(value) for value in parts}
    if origin in (Union, UnionType, Annotated):
        return set().union(*map(_kinds, parts[:1] if origin is Annotated else parts))
    return {origin or annotation}


def _parsed(text: str, field: "FieldInfo | None") -> Any:
    """A number, a list, `true` or `None` as such. The settings refuse wrong text, by name."""
    kinds = set() if field is None else _kinds(field.annotation)
    texts = {kind for kind in kinds if isinstance(kind, type) and issubclass(kind, str | PurePath)}
    if text in ("None", "null") if texts else text.lower() in ("none", "null"):
        return text if texts and NoneType not in kinds else None
    for parse in () if texts and kinds <= {*texts, NoneType} else (json.loads, float):
        with suppress(RecursionError, ValueError):
            return parse(text)
    return text


def _options(settings: "type[Settings]", method: str = "") -> Parameters:
    """An option for each field, and for those of the variant of `method`, if it has one."""
    from pong_mcts.train.settings import ALIASES

    variant, when = _VARIANTS.get(method, (None, ""))
    own, other = settings.model_fields, declared_settings(variant).model_fields if variant else {}
    options: Parameters = {}
    for name, field in (own | other | own).items():
        is_hidden = field.default is None or field.is_required() or field.default_factory
        shown = "" if is_hidden or field.default is False else str(field.default)
        if name in other and name not in own:
            shown = f"{when}, {shown}" if shown else ""
        elif name in other and other[name].default != field.default:
            shown += f"; {when}, {other[name].default}"
        short = [alias for alias, full in ALIASES.items() if full == name and alias not in own]
        flags = [f"--{each.replace('_', '-')}" for each in sorted([name, *short], key=len)]
        details = {"help": field.description, "show_default": shown or False}
        if (kinds := _kinds(field.annotation) - {NoneType}) == {bool}:
            options[name] = _optional(bool, *(f"{f}/--no-{f[2:]}" for f in flags), **details)
        elif kinds:
            names = {kind.__name__.lower() if kind in _SIMPLE else "json" for kind in kinds}
            metavar = f"<{'|'.join(sorted(names))}>"
            options[name] = _optional(str, *flags, metavar=metavar, **details)
    return options


def _parameters(method: str, settings: "type[Settings]") -> Parameters:
    options = _LOOP_OPTIONS | _options(settings, method)
    if method == "expert":
        teacher = _optional(
            str,
            help="With `ram`, distil a teacher that reads the console's RAM. With `none`, learn "
            "from the agent's own games by search.",
            show_default="ram",
        )
        del options["games"], options["spread"], options["tuned"]
        return {"teacher": teacher} | options
    if method == "impala":
        options["online"] = _optional(bool, "--online", help="Learn online, from its own games.")
    config = getattr(settings, "CONFIG", None)
    return {
        "data": (o.Data, None),
        "config": _optional(str, help="The dataset config to read.", show_default=config),
        "task": _optional(str, help="A task from `pong-mcts tasks`."),
        **options,
    }


def _given(options: Mapping[str, Any], fields: Mapping[str, "FieldInfo"]) -> dict[str, Any]:
    """The options that were given, with the text of each setting parsed."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if str(value).startswith("--"):
            raise UsageError(f"--{name.replace('_', '-')} needs a value, but {value} follows it.")
        if name in fields and isinstance(value, str):
            given[name] = _parsed(value, fields[name])
    return given


def _refuse_at_once(settings: "type[Settings]", given: Mapping[str, Any]) -> None:
    """The checks of a new run that need no torch. `fit` makes them too, but seconds later."""
    settings(**{name: value for name, value in given.items() if name in settings.model_fields})
    for name in given.keys() & _COUNTS.keys():
        check_count(name, given[name])
    out = given["out"].expanduser()
    check_free(out, f"Choose a new folder{', or pass --resume' * (out / 'run.json').is_file()}.")
    if "task" in given:
        from pong_mcts.dataset.tasks import find_task

        find_task(given["task"])


def command_of(method: str) -> Typer:
    settings = _settings(method)
    variant = declared_settings(_VARIANTS[method][0]) if method in _VARIANTS else settings

    def train(as_json: bool, data: str | None = None, **options: Any) -> None:
        given = _given(options, variant.model_fields | settings.model_fields)
        if not (given["resume"] or names_code(method) or "RANK" in os.environ):
            is_variant = given.get("online") or given.get("teacher") == "none"
            _refuse_at_once(variant if is_variant else settings, given)
        from pong_mcts.run.fit import fit

        with redirect_stdout(sys.stderr):
            results = fit(
                find_method_class(method) if names_code(method) else method, data, **given
            )
        results |= {"run": str(given["out"])} | ({"method": method} if names_code(method) else {})
        if not is_later_rank():  # Under `torchrun` only the first rank speaks.
            show(results, as_json, run_text)

    return _command(train, _parameters(method, settings) | _RUN_OPTIONS, _SUMMARIES.get(method))


def parse_settings(method: str, words: list[str]) -> dict[str, Any]:
    """The settings that `words` give, as options of `train METHOD`."""
    settings = _settings(method)
    command = _command(lambda **options: options, _LOOP_OPTIONS | _options(settings))
    options = command(words, f"pong-mcts train {method}", standalone_mode=False)
    return _given(options, settings.model_fields)


def parse_values(method: str, name: str, text: str) -> list[Any]:
    """The values `A,B,C` of one of a method's settings. One may be a list, as a schedule is."""
    field, values, waiting = _settings(method).model_fields.get(name), [], list[str]()
    for piece in text.split(","):
        value = ",".join(waiting := [*waiting, piece])
        if sum(map(value.count, "[{")) <= sum(map(value.count, "]}")):
            values.append(_parsed(value.strip(), field))
            waiting = []
    return values + [",".join(waiting)] * bool(waiting)


def _command(function: Any, parameters: Parameters, summary: str | None = None) -> Typer:
    """A command that calls `function` with these parameters."""
    function.__annotations__ = {key: kind for key, (kind, _) in parameters.items()}
    function.__signature__ = Signature(
        [
            Parameter(key, Parameter.KEYWORD_ONLY, annotation=kind, default=default)
            for key, (kind, default) in parameters.items()
        ]
    )
    command = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    command.command(help=summary)(function)
    return command


def _add_command(group: Typer, name: str) -> None:
    def forward(context: Context) -> None:
        if code := command_of(name)(context.args, context.command_path, standalone_mode=False):
            raise Exit(code)

    summary = _SUMMARIES.get(name)
    group.command(name, help=summary, context_settings=_PASS_ON, add_help_option=False)(forward)


for _name in _SUMMARIES:
    _add_command(app, _name)
