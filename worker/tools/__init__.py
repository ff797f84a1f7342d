"""What `ps-model` does on a device, and what it works out without one."""
