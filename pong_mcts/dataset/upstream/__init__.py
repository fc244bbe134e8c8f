"""Files in OpenDILab's layout: frames, actions and hidden states, with no logs behind them."""
