"""`pong-mcts train ...`: a command for each line of the table of methods.

Its options are the fields of its settings. Those need torch, so the command is made only when it
is called.
"""

from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Context, Exit, Option, Typer

from pong_mcts.cli import options as o
from pong_mcts.cli.output import run_text, show
from pong_mcts.runtime.processes import is_later_rank
from pong_mcts.train.methods import METHODS, find_method

if TYPE_CHECKING:
    from pong_mcts.train.settings import Settings

app = Typer(help="Train a baseline or the expert.", no_args_is_help=True, rich_markup_mode=None)

_SUMMARIES = {name: summary for name, (_, summary) in METHODS.items()}
_SUMMARIES["expert"] = "A searching agent, with a teacher or by itself. It reads no dataset."
_FLAGS = {"learning_rate": ("--lr",), "tables": ("--parallel-games", "--tables")}

# Each parameter's annotation and default.
Parameters = dict[str, tuple[Any, Any]]
_OF_RUNS: Parameters = {
    "out": (Annotated[Path, Option(help="A new or empty folder for the run.")], Parameter.empty),
    "device": (Annotated[str, Option(help="A torch device, such as cpu or cuda.")], "cpu"),
    "resume": (Annotated[bool, Option("--resume", help="Go on with the run in --out.")], False),
    "as_json": (o.Json, False),
}
_OF_ACTORS: Parameters = {
    "online": (Annotated[bool, Option("--online", help="Learn from its own play.")], False),
    "workers": (o.Workers, None),
    "ray": (o.Ray, None),
    "store": (
        Annotated[str | None, Option(metavar="URL", help="Pass rollouts through this MongoDB.")],
        None,
    ),
}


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
        kind = kinds.pop() if kinds in ({int}, {float}, {bool}) else str
        shown = "" if field.default is None or kind is bool else str(field.default)
        if name in other and name not in own:
            shown = f"{when}, {shown}"
        elif name in other and other[name].default != field.default:
            shown += f"; {when}, {other[name].default}"
        flags = _FLAGS.get(name, [f"--{name.replace('_', '-')}"])
        option = Option(*flags, help=field.description, show_default=shown or False)
        options[name] = Annotated[kind | None, option], None
    return options


def _parameters(name: str) -> Parameters:
    if name == "expert":
        from pong_mcts.train.expert.pipeline import ExpertSettings
        from pong_mcts.train.self_taught.settings import SelfTaughtSettings

        teacher = Option(
            help="ram (it copies a teacher that reads RAM) or none (it teaches itself by search).",
        )
        options = _options(ExpertSettings, SelfTaughtSettings, "with no teacher")
        return {"teacher": (Annotated[str, teacher], "ram")} | options
    method = find_method(name)
    config = Annotated[str | None, Option(help="The config.", show_default=method.CONFIG)]
    of_data: Parameters = {"data": (o.Data, None), "config": (config, None)}
    of_data["task"] = Annotated[str | None, Option(help="One of `pong-mcts tasks`.")], None
    if name != "impala":
        return of_data | _options(method)
    from pong_mcts.train.impala.online import OnlineSettings

    return of_data | _options(method, OnlineSettings, "online") | _OF_ACTORS


def command_of(name: str) -> Typer:
    def train(out: Path, as_json: bool, data: str | None = None, **options: Any) -> None:
        from pong_mcts.train.fit import fit

        results = fit(name, data, out=out, **options)
        if not is_later_rank():  # Under `torchrun` only the first rank speaks.
            show(results | {"run": str(out)}, as_json, run_text)

    parameters = _parameters(name) | _OF_RUNS
    train.__annotations__ = {key: kind for key, (kind, _) in parameters.items()}
    train.__signature__ = Signature(  # type: ignore[attr-defined]
        [
            Parameter(key, Parameter.KEYWORD_ONLY, annotation=kind, default=default)
            for key, (kind, default) in parameters.items()
        ]
    )
    command = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    command.command(help=_SUMMARIES[name])(train)
    return command


def _forward_to(name: str) -> Callable[[Context], None]:
    def forward(context: Context) -> None:
        if code := command_of(name)(context.args, context.command_path, standalone_mode=False):
            raise Exit(code)

    return forward


for _name, _summary in _SUMMARIES.items():
    _pass_on = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(_name, help=_summary, context_settings=_pass_on, add_help_option=False)(
        _forward_to(_name)
    )
