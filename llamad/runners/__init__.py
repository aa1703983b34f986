"""What runs the models: systemd, or the foreground runner of `llamad run`."""
