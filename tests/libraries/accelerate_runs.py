import accelerate
import covey.accelerate
import library_runs
from library_runs import BATCH, IS_PLAIN, MODE, llama, own_folder, pad, texts, weights
from torch.utils.data import DataLoader

import torch
from torch import nn


def make(**settings):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    return accelerate.Accelerator(**settings) if IS_PLAIN else covey.accelerate.Accelerator(strategy=MODE, **settings)


def tokens_accumulation_clipping_and_evaluation():
    accelerator, model = make(gradient_accumulation_steps=2), llama()
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)
    training = DataLoader(texts(25), BATCH, shuffle=True, collate_fn=pad)
    # Accelerate steps a scheduler once for each worker.
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 6 * accelerator.num_processes)
    model, optimizer, training, scheduler = accelerator.prepare(model, optimizer, training, scheduler)
    evaluation = accelerator.prepare(DataLoader(texts(13, 1), BATCH, collate_fn=pad))
    norms, scores = [], []
    for _ in range(2):
        for batch in training:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        for batch in evaluation:
            with torch.no_grad():
                scores.append(accelerator.gather_for_metrics(first := model(**batch).logits[:, 0]))
                scores.append(accelerator.gather(first))
    accelerator.end_training()
    return {"weights": weights(accelerator.unwrap_model(model)), "norms": norms, "scores": torch.cat(scores)}


def resuming_within_an_epoch():
    def train(is_resumed):
        configuration = accelerate.DataLoaderConfiguration(split_batches=True, use_seedable_sampler=True)
        accelerator, model = make(dataloader_config=configuration, cpu=True), llama()
        optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4))
        model, loader = accelerator.prepare(model, DataLoader(texts(25), 6, shuffle=True, collate_fn=pad))
        if is_resumed:
            accelerator.load_state(own_folder("state"))
            loader.set_epoch(0)
        for step, batch in enumerate(accelerator.skip_first_batches(loader, 2) if is_resumed else loader):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            if step == 1 and not is_resumed:
                accelerator.save_state(own_folder("state"), safe_serialization=False)
        return weights(model)

    whole, resumed = train(False), train(True)
    torch.testing.assert_close(resumed, whole)
    return resumed


def two_models_and_optimizers():
    accelerator = make()
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 4)).double() for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    *_, first, second, loader = accelerator.prepare(
        *models, *optimizers, DataLoader(torch.randn(25, 4).double(), BATCH)
    )
    for rows in loader:
        for optimizer, sign in ((first, 1), (second, -1)):
            optimizer.zero_grad()
            accelerator.backward(sign * models[1](models[0](rows)).square().mean())
            optimizer.step()
    return weights(nn.ModuleList(models))


if __name__ == "__main__":
    library_runs.main(globals())
