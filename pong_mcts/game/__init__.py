"""The emulator, game logs, replay, and playing an agent."""
