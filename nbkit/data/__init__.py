"""From a folder of images to the tensors of each step."""
