"""A model that both trainers can train."""

import lightning
import torch

from tests.torch.loops import network


class Regression(lightning.LightningModule):
    def __init__(self, fail_at=None):
        super().__init__()
        self.net, self.fail_at = network(), fail_at

    def forward(self, x):
        return {"loss": (self.net(x) - x[:, :3]).square().mean()}

    def training_step(self, x, _):
        if self.global_step == self.fail_at:
            raise ZeroDivisionError
        return self(x)["loss"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3), "interval": "step"}]
