"""Model files of earlier formats."""

from typing import Any

# Format 1 had kinds for two methods' networks, whose configs' fields are those methods' settings.
_FORMAT_1_METHODS = {"procedure policy": "pc", "decision transformer": "dt"}


def tensor_names(state: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the prefix that `torch.compile` gives to a module's weights."""
    if header["format_version"] > 1:
        return state
    return {name.replace("_orig_mod.", ""): value for name, value in state.items()}


def model_header(header: dict[str, Any]) -> dict[str, Any]:
    """A model file's header in format 3. That of any other kind of file is left as it is."""
    kind, config = header.get("kind"), header.get("config", {})
    kinds = "policy", "world model", "custom policy", "method's network", *_FORMAT_1_METHODS
    if header["format_version"] >= 3 or kind not in kinds:
        return header
    if header.get("plays_sparsely"):
        config = {**config, "sparse_encoder": True}
    player, own = None, header.get("own")
    takes_network = header.get("takes_network")
    if kind in ("policy", "world model"):
        player = {"architecture": kind, "config": config}
    elif kind == "custom policy":
        player = {"architecture": "custom", "config": {"network": own}}
    elif kind in _FORMAT_1_METHODS:
        config, takes_network = {"sparse_encoder": False, **config}, own is not None
        player = {"architecture": _FORMAT_1_METHODS[kind], "config": config}
    elif "method" in header and "builtin_method" in header:  # A user's subclass of `pc` or `dt`.
        player = {"architecture": header["builtin_method"], "config": header["builtin_settings"]}
    is_builtin = "method" not in header and "builtin_method" in header
    settings = header.get("builtin_settings" if is_builtin else "settings", {})
    if header.get("builtin_method") == "impala" and kind == "policy":  # It came from `init`.
        settings = settings | {"width": config["width"]}
    return {
        "format_version": 3,
        "kind": "model",
        "method": header.get("builtin_method" if is_builtin else "method"),
        "is_builtin": is_builtin,
        "settings": settings,
        "network": own if takes_network else None,
        "is_whole": bool(header.get("whole_network")),
        "player": player,
        "temperature": header.get("temperature"),
    }
