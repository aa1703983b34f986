"""From one model's settings to its launch, with the checks that need the disk or the binary."""
