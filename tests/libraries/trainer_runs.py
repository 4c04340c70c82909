import json
import os
import signal
import time
from pathlib import Path

import covey.transformers
import library_runs
import pytest
import transformers as hf
from library_runs import BATCH, FOLDER, IS_PLAIN, MODE, RANK, bert, llama, own_folder, pad, texts, weights

import torch

SETTINGS = {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": 2, "num_train_epochs": 2}
SETTINGS |= {"optim": "sgd", "learning_rate": 0.3, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
SETTINGS |= {"dataloader_pin_memory": False}
ADAM = {"optim": "adamw_torch_fused", "adam_epsilon": 1e-4, "learning_rate": 0.01, "weight_decay": 0.1}
TIMES = ("runtime", "second", "time", "flos")


def make(name, model, kind=hf.Trainer, arguments=hf.TrainingArguments, given=None, options=None, **settings):
    given = {"train_dataset": texts(25), "eval_dataset": texts(9, 1), "data_collator": pad} | (given or {})
    trainer = kind(model=model, args=arguments(own_folder(name), **SETTINGS | settings), **given)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer if IS_PLAIN else covey.transformers.distribute(trainer, MODE, **options or {})


def outcome(trainer, **more):
    logs = [{k: v for k, v in line.items() if not k.endswith(TIMES)} for line in trainer.state.log_history]
    return {"weights": weights(trainer.model), "logs": logs, **more}


def accuracy(prediction):
    hits = prediction.predictions == prediction.label_ids
    return {"accuracy": float(hits.mean()), "by_row": hits.mean(1).tolist()}


def tokens_accumulation_clipping_and_evaluation():
    given = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    settings = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "warmup_steps": 1, "eval_strategy": "steps"}
    trainer = make(
        "tokens", llama(), given=given, eval_steps=2, include_num_input_tokens_seen="non_padding", **settings
    )
    trainer.train()
    return outcome(trainer, predictions=torch.tensor(trainer.predict(texts(5, 2)).predictions))


def a_model_that_takes_no_token_count():
    model = bert(hf.BertForTokenClassification)
    trainer = make("bert", model, gradient_accumulation_steps=3, max_grad_norm=0, use_cpu=True)
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    return outcome(trainer)


def a_subclass_with_a_loss_of_its_own():
    class Weighted(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels").flatten()
            scores = model(**inputs).logits.flatten(0, 1)
            return torch.nn.functional.cross_entropy(scores, labels, torch.arange(1.0, scores.shape[1] + 1).double())

    trainer = make("subclass", llama(), Weighted, optim="adafactor", learning_rate=0.001)
    trainer.train()
    return outcome(trainer)


def early_stopping_and_the_best_model():
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    settings |= {"load_best_model_at_end": True, "save_total_limit": 2, "num_train_epochs": 20}
    trainer = make("best", llama(), given={"callbacks": [hf.EarlyStoppingCallback(2)]}, **ADAM | settings)
    trainer.train()
    assert trainer.state.global_step < 100
    files = sorted(str(path.relative_to(own_folder("best"))) for path in Path(own_folder("best")).rglob("*"))
    assert RANK == 0 or not files
    return outcome(trainer, on_the_chief=dict.fromkeys(files, 0))


def resuming_a_checkpoint_that_only_the_chief_has():
    settings = ADAM | {"save_strategy": "steps", "save_steps": 7}
    make("resume", llama(), **settings).train()
    # The batch for each worker is another, as it would be on another number of workers.
    settings["per_device_train_batch_size"] = BATCH + (not IS_PLAIN)
    trainer = make("resumed", llama(), **settings)
    trainer.train(own_folder("resume") + "/checkpoint-7")
    return outcome(trainer)


def grouping_by_length_and_a_strided_score():
    given = {"preprocess_logits_for_metrics": lambda logits, _: logits[:, 0, 1], "train_dataset": texts(49)}
    trainer = make("lengths", llama(), given=given, train_sampling_strategy="group_by_length")
    trainer.train()
    return outcome(trainer, scores=torch.tensor(trainer.predict(texts(5, 2)).predictions))


def a_stream():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(texts(25))

    trainer = make("stream", llama(), given={"train_dataset": Stream()}, max_steps=7)
    trainer.train()
    return outcome(trainer)


def a_batch_that_has_text():
    class Skipping(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            assert len(inputs.pop("names")) == len(inputs["labels"])
            return super().compute_loss(model, inputs, *args, **kwargs)

    given = {"data_collator": lambda samples: pad(samples) | {"names": ["a"] * len(samples)}}
    trainer = make("text", llama(), Skipping, given=given)
    trainer.train()
    return outcome(trainer)


def sft_with_lora():
    import datasets
    import peft
    import pyarrow
    import tokenizers
    import trl

    vocabulary = tokenizers.models.WordLevel({str(number): number for number in range(library_runs.VOCABULARY)}, "1")
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), pad_token="0", eos_token="2"
    )
    given = {"processing_class": tokenizer, "data_collator": None, "peft_config": peft.LoraConfig(r=4)}
    for name, count in (("train_dataset", 25), ("eval_dataset", 9)):
        given[name] = datasets.Dataset(pyarrow.Table.from_pylist(texts(count)), fingerprint=name)
    settings = {"bf16": False, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
    trainer = make("sft", llama().float(), trl.SFTTrainer, trl.SFTConfig, given, **settings)
    trainer.train()
    return outcome(trainer)


def a_contrastive_loss_is_refused():
    class Contrastive(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            rows = model(input_ids=inputs["input_ids"]).logits[:, 0]
            return torch.nn.functional.cross_entropy(rows @ rows.T, torch.arange(len(rows)))

    if not IS_PLAIN:
        with pytest.raises(covey.Error, match="per_worker_loss=True"):
            make("contrastive", llama(), Contrastive).train()
    trainer = make("contrastive", llama(), Contrastive, options={"per_worker_loss": True})
    return {"steps": trainer.train().global_step}


class Faults(hf.TrainerCallback):
    """TEST_FAULTS lists [RANK, step, event]. Each happens once."""

    def __getattribute__(self, event):
        def strike(_, state, *__, **___):
            fault = [RANK, state.global_step, event]
            mark = FOLDER / f"fault {fault}"
            if fault in json.loads(os.environ.get("TEST_FAULTS", "[]")) and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if event == "on_step_end" and covey.init().size < int(os.environ.get("TEST_AWAITED", 0)):
                time.sleep(4)  # A replacement takes many seconds to import its libraries.

        return strike if event.startswith("on_") else super().__getattribute__(event)


def with_faults():
    settings = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 4, "num_train_epochs": 3}
    settings |= {"save_strategy": "steps", "save_steps": 4, "disable_tqdm": False, "use_cpu": True}
    given = {"train_dataset": texts(61), "callbacks": [Faults()]}
    trainer = make("faults", llama(), given=given, **ADAM | settings)
    trainer.train()
    return outcome(trainer)


if __name__ == "__main__":
    library_runs.main(globals())
