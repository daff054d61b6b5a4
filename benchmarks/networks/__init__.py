"""Whole networks: the backend beside the best torch.compile. It needs timm, torchvision and transformers."""
