"""What the adapters of libraries that own the training loop share: Trainer, Accelerate and Lightning."""
