"""Ray plumbing: the connection to Ray, and the placement of actors."""
