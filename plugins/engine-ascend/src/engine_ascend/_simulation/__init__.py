"""CPU stand-ins for the parts of torch-npu that the plugin calls."""
