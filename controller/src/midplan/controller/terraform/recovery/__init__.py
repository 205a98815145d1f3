"""What happens after a runner or the controller has died in the middle of a call."""
