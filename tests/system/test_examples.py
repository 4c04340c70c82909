import os

import numpy as np
import pytest
from jobs import ROOT, run
from marks import slow_but
from PIL import Image


@pytest.fixture
def example(tmp_path):
    """Runs an example on two workers, and returns the lines that rank 0 printed."""

    def on_two_workers(name, *arguments):
        done = run("covey", "run", "-n", 2, "--", "python", ROOT / "examples" / name, *arguments, cwd=tmp_path)
        return [line for line in done.stdout.splitlines() if line.startswith("[0]")]

    return on_two_workers


def last_number(line):
    return float(line.split()[-1])


@pytest.mark.parametrize("library", slow_but("torch", every=["torch", "keras", "accelerate", "lightning"]))
def test_fashion_mnist(example, library):
    assert last_number(example(f"fashion_mnist_{library}.py", os.environ["FASHION_MNIST"], "--samples", 5000)[-1]) > 0.7


@pytest.mark.slow
def test_resnet50(example, tmp_path):
    random = np.random.default_rng(0)
    for index in range(13):
        folder = tmp_path / ("train" if index < 8 else "val") / f"n{index % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(255, size=(40, 50, 3), dtype=np.uint8)).save(folder / f"{index}.JPEG")
    [line] = example("resnet50.py", ".", "--epochs", 1, "--batch-size", 4, "--side", 32)
    assert line.endswith("on 5 images")


@pytest.mark.slow
def test_distilgpt2(example, tmp_path):
    (tmp_path / "text").write_text("".join(f"Worker {n} trains{' and trains' * n}.\n" for n in range(9)))
    first, second = example("distilgpt2.py", "text")
    assert last_number(second) < last_number(first)
    assert (tmp_path / "runs" / "distilgpt2" / "model.safetensors").exists()


@pytest.mark.slow
def test_trainer_with_lora(example, tmp_path):
    (tmp_path / "text").write_text("".join(f"Worker {n} trains{' and trains' * n}.\n" for n in range(9)))
    *_, before, _, after = example("trainer_lora.py", "text")[-1].split()
    assert float(after) < float(before)
    assert (tmp_path / "runs" / "lora" / "adapter_model.safetensors").exists()


@pytest.mark.slow
def test_the_pretrained_gpt2_is_fine_tuned_across_hosts(make_hosts, start, tmp_path):
    (tmp_path / "text").write_text("".join(f"Worker {n} trains{' and trains' * n}.\n" for n in range(9)))
    command = ["python", ROOT / "examples" / "gpt2_pipeline.py", tmp_path / "text", "--out", tmp_path / "out"]
    run(*command, "--epochs", 0)  # Test hosts cannot reach the hub, so this fills its cache.
    ranks = make_hosts(2).start_ranks(start, *command, env={"HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1})
    output, _ = (process.finish() for process in ranks)
    assert "pipeline for 2 workers" in output
    first, second = (last_number(line) for line in output.splitlines() if line.startswith("epoch"))
    assert second < first < 7
    check = "import sys, transformers as t\n"
    check += "_, report = t.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)\n"
    check += "assert not report['missing_keys']"
    run("python", "-c", check, tmp_path / "out")


@pytest.mark.slow
def test_dqn_learns_to_balance(example):
    assert last_number(example("dqn.py")[-1]) >= 195
