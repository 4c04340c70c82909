import logging
import warnings
from pathlib import Path

import covey.lightning
import library_runs
import lightning
import pytest
import torchmetrics
from library_runs import BATCH, IS_PLAIN, MODE, RANK, VOCABULARY, llama, own_folder, pad, texts, weights
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader

import torch
from torch import nn

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", ".*(many workers|logging interval|not empty|LeafSpec)")


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()
        self.seen, self.checked = (torchmetrics.SumMetric() for _ in range(2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=VOCABULARY, ignore_index=-100)

    def training_step(self, batch, index):
        output = self.model(**batch)
        self.seen(batch["attention_mask"].sum())
        self.accuracy(output.logits.argmax(-1), batch["labels"])
        self.log("loss", output.loss, on_epoch=True)
        self.log("tokens", batch["attention_mask"].sum().float(), reduce_fx="sum", on_epoch=True)
        self.log_dict({"seen": self.seen, "accuracy": self.accuracy}, on_step=False, on_epoch=True)
        return output.loss

    def validation_step(self, batch, index, dataloader_idx=0):
        self.checked.update(batch["attention_mask"].sum())
        self.log("validation", self.model(**batch).loss)

    def on_validation_epoch_end(self):
        self.log("checked", self.checked.compute(), sync_dist=True)
        self.checked.reset()

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class History(lightning.Callback):
    def __init__(self):
        self.lines = []

    def note(self, trainer, *_):
        self.lines.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    on_train_batch_end = on_validation_end = on_train_end = note


def make(name, others=(), options=None, **settings):
    history = History()
    settings |= {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    settings |= {
        "strategy": "auto" if IS_PLAIN else covey.lightning.CoveyStrategy(MODE, **options or {}),
        "callbacks": [history, *others],
    }
    defaults = {"max_epochs": 2, "enable_checkpointing": bool(others), "default_root_dir": own_folder(name)}
    return lightning.Trainer(**defaults | settings), history.lines


def training(**options):
    return DataLoader(texts(25), BATCH, collate_fn=pad, **options)


def validation(count):
    return DataLoader(texts(count, 1), 2, collate_fn=pad)


def tokens_accumulation_clipping_and_evaluation():
    module, settings = LanguageModel(), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    trainer, history = make("tokens", num_sanity_val_steps=0, **settings)
    trainer.fit(module, training(shuffle=True), [validation(9), validation(2)])
    return {"weights": weights(module), "history": history, "test": trainer.test(module, validation(7), verbose=False)}


def early_stopping_and_the_best_model():
    module, folder = LanguageModel(), Path(own_folder("best"))
    others = [
        callbacks.EarlyStopping("validation", patience=1),
        callbacks.ModelCheckpoint(folder, monitor="validation"),
    ]
    trainer, _ = make("best", others, max_epochs=30)
    trainer.fit(module, training(shuffle=True), validation(9))
    assert trainer.current_epoch < 30
    tested = trainer.test(dataloaders=validation(7), ckpt_path="best", verbose=False)
    names = [path.name for path in folder.glob("*")]
    assert RANK == 0 or not names
    return {"weights": weights(module), "test": tested, "on_the_chief": dict.fromkeys(names, 0)}


def resuming_a_checkpoint_that_only_the_chief_has():
    for epochs, checkpoint in ((1, None), (3, "last")):
        module, others = LanguageModel(), [callbacks.ModelCheckpoint(own_folder("resume"), save_last=True)]
        trainer, _ = make("resume", others, max_epochs=epochs, limit_val_batches=0)
        trainer.fit(module, training(), ckpt_path=checkpoint)
    return {"weights": weights(module), "steps": trainer.global_step}


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 4)) for _ in range(4)))
        self.double()
        self.seen = {"rows": []}

    def configure_optimizers(self):
        return torch.optim.NAdam(self.parameters(), 0.001, eps=1e-4)


def fit(module, **options):
    trainer, history = make("regression", options=options)
    trainer.fit(module, DataLoader(torch.randn(25, 4).double(), BATCH))
    return {"weights": weights(module), "history": history}


def a_sum_and_a_list_of_outputs():
    class Summing(Regression):
        def training_step(self, rows, index):
            self.seen["rows"].append(len(rows))
            self.log("loss", loss := (self.layers(rows) - rows).square().sum())
            return {"loss": loss, "rows": rows}

        def on_train_batch_end(self, outputs, *_):
            assert len(outputs["rows"]) in (0, self.seen["rows"][-1])

        def on_train_epoch_end(self):
            self.log("rows", float(sum(self.seen["rows"])), sync_dist=True, reduce_fx="sum")

    return fit(Summing())


def a_mean_that_ends_in_a_sum_and_metrics_that_keep_lists():
    class Classifier(Regression):
        def __init__(self):
            super().__init__()
            tops = {f"top{k}": torchmetrics.Accuracy("multiclass", num_classes=4, top_k=k) for k in (1, 2, 3)}
            self.metrics = torchmetrics.MetricCollection(
                {**tops, "area": torchmetrics.AUROC("multiclass", num_classes=4)}
            )

        def training_step(self, rows, index):
            scores, weights = self.layers(rows), rows[:, 0].abs()
            self.metrics.update(scores.detach().softmax(1), rows.argmax(1))
            losses = nn.functional.cross_entropy(scores, rows.argmax(1), reduction="none")
            return (losses * weights / weights.sum()).sum()

        def on_train_epoch_end(self):
            self.log_dict(self.metrics.compute(), sync_dist=True)

    return fit(Classifier())


def a_collective_call_in_a_step_needs_per_worker_loss():
    class Gathering(Regression):
        def training_step(self, rows, index):
            self.all_gather(rows.sum())
            return self.layers(rows).square().mean()

    if not IS_PLAIN:
        with pytest.raises(covey.Error, match="training_step makes a collective call"):
            fit(Gathering())
    return fit(Gathering(), per_worker_loss=True)


def manual_optimization_with_two_optimizers():
    class Adversarial(Regression):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, rows, index):
            for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss := sign * nn.functional.mse_loss(self.layers(rows), rows))
                optimizer.step()
            self.log("loss", loss)

        def configure_optimizers(self):
            return [torch.optim.SGD(half.parameters(), 0.01) for half in (self.layers[:2], self.layers[2:])]

    return fit(Adversarial())


if __name__ == "__main__":
    library_runs.main(globals())
