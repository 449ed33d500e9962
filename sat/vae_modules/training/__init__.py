"""From a config to a trained model. Start reading at `job`; `sgm.training` has the loop."""
