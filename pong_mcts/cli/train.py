"""`pong-mcts train ...`: a command for each line of the table of methods, or a `FILE.py:Class`.

Its options are the fields of its settings. Those need torch, so the command is made only when it
is called.
"""

import json
import sys
from contextlib import redirect_stdout, suppress
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

from typer import Context, Exit, Option, Typer
from typer.core import TyperGroup
from typer.main import get_command

from pong_mcts.cli import options as o
from pong_mcts.cli.options import find_method_class, names_code
from pong_mcts.cli.output import run_text, show
from pong_mcts.runtime.processes import is_later_rank
from pong_mcts.train.methods import METHODS, find_method

if TYPE_CHECKING:
    from pong_mcts.train.settings import Settings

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
_FLAGS = {
    "learning_rate": ("--lr", "--learning-rate"),
    "num_envs": ("--num-envs", "--parallel-games"),
}

# Each parameter's annotation and default.
Parameters = dict[str, tuple[Any, Any]]
_RUN_OPTIONS: Parameters = {
    "out": (Annotated[Path, Option(help="A new or empty folder for the run.")], Parameter.empty),
    "device": (Annotated[str, Option(help="A torch device, such as cpu or cuda.")], "cpu"),
    "resume": (Annotated[bool, Option("--resume", help="Resume the run in --out.")], False),
    "as_json": (o.Json, False),
}
_LOOP_OPTIONS: Parameters = {
    name: (Annotated[kind | None, Option(help=text)], None)
    for name, kind, text in [
        ("init", str, "An earlier run to start from."),
        ("eval_every", int, "Evaluate every N of --steps, on games that the benchmark never uses."),
        ("eval_episodes", int, "The number of games in each evaluation; 10 by default."),
        ("eval_max_steps", int, "Truncate each evaluation game after this many steps."),
        ("checkpoint_every", int, "Keep a checkpoint every N of --steps."),
    ]
}
_TUNED = Option("--tuned", help="Use the settings that `tune` chose for this method and task.")
_LOOP_OPTIONS["tuned"] = Annotated[bool | None, _TUNED], None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _is_container(annotation: Any) -> bool:
    kinds = {get_origin(kind) or kind for kind in (annotation, *get_args(annotation))}
    return bool(kinds & {list, tuple, set, dict})


def _from_json(text: str) -> Any:
    """A number, a list, `true` or `false` as such. The settings refuse wrong text, by name."""
    for parse in (json.loads, float):
        with suppress(RecursionError, ValueError):
            return parse(text)
    return text.strip()


def _options(
    settings: "type[Settings]", variant: "type[Settings] | None" = None, when: str = ""
) -> Parameters:
    """An option for each field. It is `None` if left out: the settings hold the defaults.

    Args:
        variant, when: Other settings that the command can take, and what selects them.
    """
    own, other = settings.model_fields, variant.model_fields if variant else {}
    options: Parameters = {}
    for name, field in (own | other | own).items():
        if not (kinds := set(get_args(field.annotation) or [field.annotation]) - {type(None)}):
            continue
        is_simple = kinds in ({int}, {float}, {bool}) and not _is_container(field.annotation)
        kind: Any = kinds.pop() if is_simple else str
        is_hidden = field.default is None or field.is_required() or field.default_factory
        shown = "" if is_hidden or field.default is False else str(field.default)
        if name in other and name not in own:
            shown = f"{when}, {shown}" if shown else ""
        elif name in other and other[name].default != field.default:
            shown += f"; {when}, {other[name].default}"
        flags = [*_FLAGS.get(name, [_flag(name)])]
        if kind is bool and field.default is not False:
            flags = [f"{flag}/--no-{flag[2:]}" for flag in flags]
        parser = _from_json if _is_container(field.annotation) else None
        option = Option(
            *flags,
            help=field.description,
            show_default=shown or False,
            parser=parser,
            metavar=parser and "JSON",
        )
        options[name] = Annotated[kind | None, option], None
    return options


def _method(name: str) -> Any:
    return find_method_class(name) if names_code(name) else find_method(name)


def _parameters(name: str) -> Parameters:
    if name == "expert":
        from pong_mcts.train.expert.pipeline import ExpertSettings

        teacher = Option(
            help="With `ram`, distil a teacher that reads the console's RAM. With `none`, learn "
            "from the agent's own games by search.",
            show_default="ram",
        )
        options = _options(ExpertSettings, find_method("self-taught"), "with no teacher")
        options |= {name: _LOOP_OPTIONS[name] for name in _LOOP_OPTIONS if name != "tuned"}
        del options["games"], options["spread"]
        return {"teacher": (Annotated[str | None, teacher], None)} | options
    method = _method(name)
    config = Annotated[
        str | None, Option(help="The dataset config to read.", show_default=method.CONFIG)
    ]
    shared: Parameters = {"data": (o.Data, None), "config": (config, None)}
    shared["task"] = Annotated[str | None, Option(help="A task from `pong-mcts tasks`.")], None
    shared |= _LOOP_OPTIONS
    if name != "impala":
        return shared | _options(method)
    online = Option("--online", help="Learn online, from its own games.")
    shared["online"] = Annotated[bool | None, online], None
    return shared | _options(method, find_method("online impala"), "online")


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def command_of(name: str) -> Typer:
    def train(out: Path, as_json: bool, data: str | None = None, **options: Any) -> None:
        from pong_mcts.run.fit import fit

        with redirect_stdout(sys.stderr):  # A user's code may print.
            results = fit(
                find_method_class(name) if names_code(name) else name,
                data,
                out=out,
                **_given(options),
            )
        if not is_later_rank():  # Under `torchrun` only the first rank speaks.
            show(results | {"run": str(out)}, as_json, run_text)

    with redirect_stdout(sys.stderr):
        parameters = _parameters(name) | _RUN_OPTIONS
    return _command(train, parameters, _SUMMARIES.get(name))


def parse_settings(method: str, words: list[str]) -> dict[str, Any]:
    """The settings that `words` give, as options of `train METHOD`."""
    parameters = _LOOP_OPTIONS | _options(_method(method))
    command = _command(lambda **options: options, parameters)
    return _given(command(words, f"pong-mcts train {method}", standalone_mode=False))


def parse_values(method: str, name: str, text: str) -> list[Any]:
    """The values `A,B,C` of one of a method's settings. One may be a list, as a schedule is."""
    field = _method(method).model_fields.get(name)
    if field is not None and field.annotation in (str, str | None):
        return [value.strip() for value in text.split(",")]
    parsed = _from_json(f"[{text}]")
    return parsed if isinstance(parsed, list) else list(map(_from_json, text.split(",")))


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
