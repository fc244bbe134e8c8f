"""What the user is told while Numba compiles."""

import numba

from pong_mcts.kernels import compiled


def test_a_long_wait_for_our_loops_is_explained_once(monkeypatch, capsys):
    def said_when_compiling(module, patience):
        def add_one(x):
            return x + 1

        add_one.__module__ = module
        monkeypatch.setattr(compiled, "PATIENCE", patience)
        assert numba.njit(add_one)(1) == 2
        return capsys.readouterr().err

    ours = compiled.__name__
    monkeypatch.setattr(compiled._NOTICE, "_said", False)
    assert said_when_compiling(ours, patience=float("inf")) == ""
    assert said_when_compiling(__name__, patience=0) == ""
    assert said_when_compiling(ours, patience=0).startswith("Compiling")
    assert said_when_compiling(ours, patience=0) == ""
