"""Record a run of Lightning's Trainer. Needs the extra `lightning`."""

import tempfile

import lightning
import torch

import gradstore
from gradstore.torch import audit, restore
from gradstore.torch.lightning import GradStoreCallback


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)

    def training_step(self, x, batch_idx):
        return (self.layer(x) - x[:, :1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


with tempfile.TemporaryDirectory() as folder, gradstore.open(folder) as store:
    callback = GradStoreCallback(store, "run")
    trainer = lightning.Trainer(max_steps=30, callbacks=[callback], devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(320, 16), batch_size=32))

    restore(store, "run@12", Regression())
    print(audit(store, "run"))
