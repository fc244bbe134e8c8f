"""`pong-mcts train ...`: a command for each line of the table of methods, or a `FILE.py:Class`.

Its options are the fields of its settings, so the command is made only when it is called. For our
own methods, torch is imported only once the arguments have been checked.
"""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from inspect import Parameter, Signature
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from typer import Option, Typer
from typer.core import TyperGroup
from typer.main import get_command

from pong_mcts.cli import options as o
from pong_mcts.cli.options import Output, Result, find_method_class, importing, names_code
from pong_mcts.errors import check_choice
from pong_mcts.runtime.files import check_free
from pong_mcts.spec import AGENTS, POLICY_FILES, RUN_FILE
from pong_mcts.train.methods import METHODS, declared_settings

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from pong_mcts.train.settings import Settings

_SIMPLE = int, float, str, Path
_SUMMARIES = {name: summary for name, (_, summary) in METHODS.items()}
_SUMMARIES["expert"] = "A searching agent, trained with or without a teacher."
# The other method that a command can train, and how its help says when.
_VARIANTS = {"impala": ("online impala", "online"), "expert": ("self-taught", "with no teacher")}


class _Methods(TyperGroup):
    """Makes a method's command when it is asked for."""

    def list_commands(self, context: Any) -> list[str]:
        return [*_SUMMARIES]

    def get_command(self, context: Any, name: str) -> Any:
        return get_command(command_of(name))


app = Typer(
    cls=_Methods,
    help="Train a baseline, the expert, or your own method. Name yours as FILE.py:Class.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _option(name: str, kind: Any, *flags: str, default: Any = None, **details: Any) -> Parameter:
    kind, option = kind | None if default is None else kind, Option(*flags, **details)
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


_LOOP_OPTIONS = [
    _option("init", str, help="An earlier run to start from."),
    _option("eval_every", int, help="Evaluate every N of --steps, on games that no table uses."),
    _option("eval_episodes", int, help="The number of games in each evaluation; 10 by default."),
    _option("eval_max_steps", int, help="Truncate each evaluation game after this many steps."),
    _option("checkpoint_every", int, help="Keep a checkpoint every N of --steps."),
    _option("tuned", bool, "--tuned", help="Use the settings that `tune` chose on this task."),
]
_RUN_OPTIONS = [
    _option("out", Path, default=Parameter.empty, help="A new or empty folder for the run."),
    _option("device", str, default="cpu", help="A torch device, such as cpu or cuda."),
    _option("resume", bool, "--resume", default=False, help="Resume the run in --out."),
]
_TEACHER = (
    "With `ram`, distil a teacher that reads the console's RAM. With `none`, learn from the "
    "agent's own games by search."
)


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


def _options(settings: "type[Settings]", method: str = "") -> list[Parameter]:
    """The loop's options, and one for each field of `settings` and of the variant of `method`."""
    from pong_mcts.train.settings import ALIASES

    variant, when = _VARIANTS.get(method, (None, ""))
    own, other = settings.model_fields, declared_settings(variant).model_fields if variant else {}
    options = [*_LOOP_OPTIONS]
    for name, field in (own | other | own).items():
        is_hidden = field.default is None or field.is_required() or field.default_factory
        shown = "" if is_hidden or field.default is False else str(field.default)
        if name in other and name not in own:
            shown = f"{when}, {shown}" if shown else ""
        elif name in other and other[name].default != field.default:
            shown += f"; {when}, {other[name].default}"
        for data in ("exploring", "expert"):
            if name in (adapted := getattr(settings, f"{data.upper()}_DEFAULTS", {})):
                shown += f"; on {data} data, {adapted[name]}"
        short = [alias for alias, full in ALIASES.items() if full == name and alias not in own]
        flags = [f"--{each.replace('_', '-')}" for each in sorted([name, *short], key=len)]
        details: Result = {"help": field.description, "show_default": shown or False}
        if (kinds := _kinds(field.annotation) - {NoneType}) == {bool}:
            options.append(_option(name, bool, *(f"{f}/--no-{f[2:]}" for f in flags), **details))
        elif kinds:
            names = {kind.__name__.lower() if kind in _SIMPLE else "json" for kind in kinds}
            metavar = f"<{'|'.join(sorted(names))}>"
            options.append(_option(name, str, *flags, metavar=metavar, **details))
    return options


def _parameters(method: str, settings: "type[Settings]") -> list[Parameter]:
    options = _options(settings, method)
    if method == "expert":
        kept = [one for one in options if one.name not in ("games", "spread", "tuned")]
        return [_option("teacher", str, help=_TEACHER, show_default="ram"), *kept]
    if method == "impala":
        options.append(_option("online", bool, "--online", help="Learn from its own games."))
    config = getattr(settings, "CONFIG", None)
    return [
        Parameter("data", Parameter.KEYWORD_ONLY, default=None, annotation=o.Data),
        _option("config", str, help="The dataset config to read.", show_default=config),
        _option("task", str, help="A task from `pong-mcts tasks`."),
        *options,
    ]


def _taking(parameters: list[Parameter], function: Any) -> Any:
    """`function`, which takes any keywords, with the signature that Typer is to read."""
    function.__signature__ = Signature(parameters)
    function.__annotations__ = {one.name: one.annotation for one in parameters}
    return function


def _given(options: Mapping[str, Any], fields: Mapping[str, "FieldInfo"]) -> Result:
    """The options that were given, with the text of each setting parsed."""
    return {
        name: _parsed(value, fields[name]) if name in fields and isinstance(value, str) else value
        for name, value in options.items()
        if value is not None
    }


def check_settings(method: str, given: Mapping[str, Any]) -> None:
    """Refuse a wrong setting of one of our methods without importing torch, as `fit` must."""
    from pong_mcts.train.settings import ALIASES

    if not names_code(method):
        others = "config", "task", "online", "teacher", *(one.name for one in _LOOP_OPTIONS)
        settings = {ALIASES.get(k, k): value for k, value in given.items() if k not in others}
        declared_settings(method)(**settings)


def command_of(method: str) -> Typer:
    settings = _settings(method)
    variant = _VARIANTS[method][0] if method in _VARIANTS else None
    fields = (declared_settings(variant).model_fields if variant else {}) | settings.model_fields

    def train(out: Path, device: str, resume: bool, data: str | None = None, **rest: Any) -> Output:
        given, folder = _given(rest, fields), out.expanduser()
        if not (resume and (folder / RUN_FILE).is_file()):
            is_variant = given.get("online") or given.get("teacher") == "none"
            chosen = variant if variant and is_variant else method
            # `fit` says which switch a setting of the other variant needs.
            own = fields if variant is None else declared_settings(chosen).model_fields
            check_settings(chosen, {name: given[name] for name in given if name in own})
            if "RANK" not in os.environ:  # Another rank may have begun to write there.
                way_out = ", or pass --resume" * (folder / RUN_FILE).is_file()
                check_free(folder, f"Choose a new folder{way_out}.")
        with importing():
            from pong_mcts.run.fit import fit
        result = fit(o.find_code(method), data, out=out, device=device, resume=resume, **given)
        result["run"] = str(out)
        return _trained(result | {"method": method} if names_code(method) else result)

    app = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    add = o.command(app, unchecked=fields, name=method, help=_SUMMARIES.get(method))
    add(_taking(_parameters(method, settings) + _RUN_OPTIONS, train))
    return app


def _trained(result: Result) -> Output:
    unit = "game steps" if {"steps_per_second", "games"} & result.keys() else "updates"
    run = result["run"]  # A bare name may be that of a bundled agent, or look like an option.
    is_ambiguous = run.startswith(("-", "~")) or run in ("random", *AGENTS, *POLICY_FILES)
    words = ["pong-mcts", "eval", os.path.join(".", run) if is_ambiguous else run]
    words += ["--method", result["method"]] if "method" in result else []
    heading = f"Trained for {result['steps']:,} {unit} in {result['seconds']:.0f} s"
    return result, "\n".join([heading, *details(result), f"Score it with: {shlex.join(words)}"])


def details(result: Result) -> list[str]:
    """A line for each measure of a training, and each path, that `result` has."""
    lines = []
    if result.get("accuracy") is not None:
        lines.append(f"Accuracy on held-out games: {result['accuracy']:.1%}")
    if "policy_lag" in result:
        lag, replaced = result["policy_lag"], result["actors_replaced"]
        lines.append(f"Policy lag: {lag:.1f} updates. Actors replaced: {replaced}")
    return lines + [f"{k.title()}: {result[k]}" for k in ("data", "run", "video") if k in result]


def parse_settings(method: str, words: list[str]) -> Result:
    """The settings that `words` give, as options of `train METHOD`."""
    settings, parser = _settings(method), Typer(add_completion=False, rich_markup_mode=None)
    parser.command()(_taking(_options(settings), lambda **options: options))
    options = parser(words, f"pong-mcts train {method}", standalone_mode=False)
    o.check_arguments(options, unchecked=settings.model_fields)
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
