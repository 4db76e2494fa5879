"""A few steps of training, on an accelerator if there is one. It knows nothing of kcert.

Try: kcert run -- python examples/train.py
"""

import torch
from torch import nn

device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True, device=device)
optimiser = torch.optim.AdamW(layer.parameters())
for step in range(2):
    x = torch.randn(2, 16, 32, device=device)
    loss = (layer(x) - x.flip(1)).square().mean()
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")
