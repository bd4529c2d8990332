"""What a call and a machine look like."""
