"""The protocol between the controller and its runners."""
