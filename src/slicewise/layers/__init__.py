"""What slicing needs from single layers and submodules."""
