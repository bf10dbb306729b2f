"""What a run leaves behind, and the forms it is handed on in."""
