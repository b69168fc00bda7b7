"""What ties xqa to torch: the ops, the quirks of Inductor, and the private names."""
