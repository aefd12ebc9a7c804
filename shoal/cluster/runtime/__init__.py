"""Ray plumbing: the connection to Ray, the placement of actors, and all use of its private API."""
