"""What a user would write instead: Flower's FedAvg, PEFT's LoRA and a torchvision loader."""
