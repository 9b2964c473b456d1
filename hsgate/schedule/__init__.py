"""When work may go, and which goes next."""
