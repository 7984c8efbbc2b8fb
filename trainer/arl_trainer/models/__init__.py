"""What the trainer knows of a pretrained model, before and after its weights load."""
