"""What patches are written with: the declaration of one, and the steps that several share."""
