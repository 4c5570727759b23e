"""All the state that treevmap keeps in torch: the frame of a call, and what is installed."""
