"""The loop of pipeline_step.py under Trainer and under Lightning, with their default clipping. Each notes its steps."""

import importlib
import os
import tempfile
import time
from typing import Any

import covey

import torch
from torch import Tensor, nn


def _own_rows(rows: int) -> int:
    return rows // int(os.environ["WORLD_SIZE"])


def trainer(model: nn.Module, data: Any, rows: int, mode: str, clock: list[float], losses: list[float]) -> None:
    transformers = importlib.import_module("transformers")

    class Notes(transformers.TrainerCallback):  # type: ignore[name-defined, misc]
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                clock.append(time.perf_counter())
                losses.append(logs["loss"])

    settings: dict[str, Any] = {"per_device_train_batch_size": _own_rows(rows), "num_train_epochs": 1}
    settings |= {"learning_rate": 1e-5, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    settings |= {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **settings)
        loop = transformers.Trainer(model, arguments, dict, data, callbacks=[Notes()])
        loop.remove_callback(transformers.PrinterCallback)
        (loop if mode == "alone" else covey.transformers.distribute(loop, mode)).train()


def lightning(model: nn.Module, data: Any, rows: int, mode: str, clock: list[float], losses: list[float]) -> None:
    library = importlib.import_module("lightning")

    class Module(library.LightningModule):  # type: ignore[name-defined, misc]
        def training_step(self, batch: dict[str, Tensor]) -> Any:
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            clock.append(time.perf_counter())
            losses.append(float(self.trainer.callback_metrics["loss"]))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)

    module = Module()
    module.model = model
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    strategy = "auto" if mode == "alone" else covey.lightning.CoveyStrategy(mode)
    loader = torch.utils.data.DataLoader(data, _own_rows(rows), collate_fn=dict)
    library.Trainer(strategy=strategy, max_epochs=1, **quiet).fit(module, loader)


LOOPS = {"trainer": trainer, "lightning": lightning}
