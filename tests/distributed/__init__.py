"""DDP, FSDP2 and DTensor, on gloo ranks over loopback, against one process."""
