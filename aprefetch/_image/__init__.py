"""Make image samples faster, with the very pixels and draws of Pillow and torchvision."""
