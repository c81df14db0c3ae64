"""Keeps experiment trackers on this machine."""

import os


def offline(monkeypatch, folder):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    values = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    values |= {f"WANDB_{kind}_DIR": str(folder / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    # Nor should wandb try to find out what machine this is.
    values |= {"WANDB_X_DISABLE_MACHINE_INFO": "true", "WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}
    for name, value in (values | {"DO_NOT_TRACK": "true"}).items():
        monkeypatch.setenv(name, value)
