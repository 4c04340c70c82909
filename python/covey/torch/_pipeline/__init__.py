"""`forward_backward` and `forward`: the passes that Covey runs itself, on one worker's share or in a pipeline."""
